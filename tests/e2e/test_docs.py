"""The manual's commands run, and it names every setting, route and model."""

import re
import sys
import tomllib
from pathlib import Path
from typing import get_args

import pytest
import yaml

from ctrserve.cli import commands
from harness.processes import Process, free_port
from model_store.recipe import FitSettings, GateSettings, ModelName, Recipe, read_recipe
from service.settings import Settings

ROOT = Path(__file__).parents[2]
PAGES = {
    path.name: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
# A reader waits for the server by eye, and sees an error's status.
PATIENT_CURL = """curl() {
    command curl -sS --fail --noproxy '*' --retry 60 --retry-delay 1 --retry-connrefused "$@"
}"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh")])
def test_commands_run(page, tmp_path):
    port = str(free_port())
    (tmp_path / "quick.toml").write_text("[fit]\nadapt = false\nepochs = 2\n")
    script = "\n".join(
        [f"PATH={Path(sys.executable).parent}:$PATH", PATIENT_CURL, *blocks(page, "sh")]
    )
    env = {
        "CTRSERVE_PORT": port,
        "CTRSERVE_WORKERS": "1",
        "CTRSERVE_CONFIG": str(tmp_path / "quick.toml"),
    }
    with Process(
        ["bash", "-euxo", "pipefail", "-c", script.replace(":8000", f":{port}")], env, tmp_path
    ) as shell:
        assert shell.process.wait(240) == 0


def test_configs_are_valid():
    texts, files = (
        [text for page in PAGES for text in blocks(page, "toml")],
        list(ROOT.glob("examples/**/*.toml")),
    )
    assert texts
    assert all(Recipe().updated(tomllib.loads(text)) != Recipe() for text in texts)
    assert all(read_recipe(path).model for path in files)


def test_everything_is_documented(server):
    settings = [*Recipe.model_fields, *FitSettings.model_fields, *GateSettings.model_fields]
    wanted = [
        *(("configuration.md", rf"`\[?{name}\]?`") for name in settings),
        *(("configuration.md", f"--{name.replace('_', '-')}") for name in Settings.model_fields),
        *(("models.md", f"`{name}`") for name in get_args(ModelName)),
        *(
            ("api.md", re.escape(path))
            for path in server.client.get("/openapi.json").json()["paths"]
            if "/v2/" not in path
        ),
    ]
    assert [pattern for page, pattern in wanted if not re.search(pattern, PAGES[page])] == []


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            path = (ROOT if page == "README.md" else ROOT / "docs") / (target or page)
            assert path.exists(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
                assert anchor in [
                    re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings
                ], (page, anchor)


def test_deployment_files_use_real_options_and_metrics(server):
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"].values()
    assert all(
        port.startswith("127.0.0.1:") for service in services for port in service.get("ports", ())
    )
    pods = [
        d["spec"]["template"]["spec"]
        for name in ("server", "worker")
        for d in yaml.safe_load_all((ROOT / f"deploy/kubernetes/{name}.yaml").read_text())
        if d["kind"] == "Deployment"
    ]
    for name, *arguments in [s["command"] for s in services if "build" in s] + [
        pod["containers"][0]["args"] for pod in pods
    ]:
        commands.commands[name].make_context(name, arguments)
    used = {
        name
        for path in ROOT.glob("deploy/monitoring/*")
        for name in re.findall(r"ctrserve_\w+", path.read_text())
    }
    served = set(re.findall(r"# TYPE (\w+)", server.client.get("/metrics").text))
    assert {re.sub(r"_(bucket|sum|count)$", "", name) for name in used} <= served
