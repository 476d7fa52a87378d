"""ctrserve beside other model servers: one core each, the same model, raw values in."""

import json
import sysconfig
from contextlib import ExitStack
from timeit import repeat

import httpx
import numpy as np
from onnx import TensorProto, helper, numpy_helper

from benchmarks import common
from benchmarks.peers.plain_export import export_plainly
from harness.processes import Process, free_port
from harness.server import Server
from model_store.features.requests.json import encode_records
from model_store.scoring.runtime import INPUT, OUTPUT, load_graph
from model_store.scoring.scorer import Scorer

# Records in a request, whether they share a context, and connections.
WORKLOADS = {
    "1 record, 1 connection": (1, False, 1),
    "1 record, 32 connections": (1, False, 32),
    "100 records, 8 connections": (100, False, 8),
    "context + 100 records, 8 connections": (100, True, 8),
}
PEERS = ("fastapi", "mlserver", "bentoml", "litserve", "pytriton")
AS_TENSOR = ("mlserver", "pytriton")
# Multiply-adds for a record: EDCN's three layers, FRNet's two context layers, and its attention.
MULTIPLY_ADDS = 3 * 390**2 + 2 * 390 * 128 + 2 * (2 * 39**2 * 10 + 2 * 39 * 10**2)


def start_peer(name, work, folder):
    python, port, scripts = common.peer_python(work, name), free_port(), common.HERE / "peers"
    command = [python, scripts / f"serve_{name}.py"]
    if name == "bentoml":
        command = [
            python,
            "-m",
            "bentoml",
            "serve",
            "serve_bentoml:Service",
            "--host",
            "127.0.0.1",
            "--port",
            port,
            "--working-dir",
            scripts,
        ]
    env = {"MODEL_FOLDER": str(folder), "PORT": str(port), "SPARE_PORT": str(free_port())}
    env |= {
        "BENTOML_DO_NOT_TRACK": "1",
        "BENTOML_HOME": str(work / "bentoml"),
        "PYTRITON_HOME": str(work / "pytriton"),
    }
    env["LD_LIBRARY_PATH"] = sysconfig.get_config_var("LIBDIR")  # PyTriton embeds libpython.
    server = Process([*common.SERVER_CORE, *command], env, cwd=work)
    server.url = f"http://127.0.0.1:{port}"
    server.survives_a_pause = name != "pytriton"  # Its processes time each other out.
    return server


def address(name, server):
    return server.url + ("/v2/models/ctr/infer" if name in AS_TENSOR else "/predict")


def body_for(name, request):
    text = json.dumps(request, separators=(",", ":"))
    return (
        {"inputs": [{"name": "body", "shape": [1, 1], "datatype": "BYTES", "data": [text]}]}
        if name in AS_TENSOR
        else request
    )


def check_scores(name, server, reference):
    """Int8 may differ from float32 by its rounding; everything else must agree."""
    for size, with_context, _ in WORKLOADS.values():
        request = next(common.requests_of(size, with_context))

        def answer(request=request):
            reply = httpx.post(
                address(name, server), json=body_for(name, request), timeout=30, trust_env=False
            )
            return reply.is_success and reply.json()

        reply = server.wait_until(answer, 180)
        records = [request.get("context", {}) | record for record in request["records"]]
        wanted = reference.score(encode_records(reference.encoder, records))
        found = reply["outputs"][0]["data"] if name in AS_TENSOR else reply["probabilities"]
        np.testing.assert_allclose(
            found, wanted, atol=0.03 if "int8" in name else 1e-5, err_msg=name
        )


def peak_multiply_adds(size=1024):
    """What one core reaches in ONNX Runtime on a large square float32 product."""
    tensors = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [size, size])]
        for name in (INPUT, OUTPUT)
    ]
    square = np.ones((size, size), np.float32)
    graph = helper.make_graph(
        [helper.make_node("MatMul", [INPUT, "w"], [OUTPUT])],
        "peak",
        *tensors,
        [numpy_helper.from_array(square, "w")],
    )
    run = load_graph(
        helper.make_model(
            graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)]
        ).SerializeToString(),
        1,
    )
    return size**3 / min(repeat(lambda: run(square), number=1, repeat=20))


def main():
    options = common.arguments(__doc__, PEERS, seconds=3, rounds=3)
    work = options.work
    stores = {
        "ctrserve": common.served_store(work),
        "ctrserve int8": common.served_store(work, "int8"),
    }
    reference = Scorer(stores["ctrserve"].bundle())
    assert Scorer(stores["ctrserve int8"].bundle()).precision == "int8"
    folder = export_plainly(reference.bundle, work / "plain")
    bodies = {
        (workload, wrapped): common.write_bodies(
            work / f"bodies-{place}-{wrapped}",
            (body_for(AS_TENSOR[0] if wrapped else "", r) for r in common.requests_of(*shape[:2])),
        )
        for place, (workload, shape) in enumerate(WORKLOADS.items())
        for wrapped in (False, True)
    }
    with ExitStack() as stack:
        servers = {}
        for name in [*stores, *options.only]:
            if name in stores:
                server = Server(
                    stores[name].root, prefix=common.SERVER_CORE, workers=None, job_worker=None
                )
            else:
                server = start_peer(name, work, folder)
            servers[name] = stack.enter_context(server)
            check_scores(name, server, reference)
            common.load(
                address(name, server), bodies[next(iter(WORKLOADS)), name in AS_TENSOR], 8, 1
            )
            common.pause(server)
        runs = {(workload, name): [] for workload in WORKLOADS for name in servers}
        for _ in range(options.rounds):
            for (workload, name), found in runs.items():
                with common.resumed(servers[name]):
                    url = address(name, servers[name])
                    found.append(
                        common.load(
                            url,
                            bodies[workload, name in AS_TENSOR],
                            WORKLOADS[workload][2],
                            options.seconds,
                        )
                    )
                assert not found[-1]["failed"] + found[-1]["shed"], (workload, name, found)
        memory = {name: common.memory_mb(server) for name, server in servers.items()}

    figures = {key: common.medians(found) for key, found in runs.items()}
    cell = "{rate:,.0f}/s, {p50:.2f}, {p99:.2f}".format_map
    rows = [
        [name, *(cell(figures[workload, name]) for workload in WORKLOADS), f"{memory[name]:.0f}"]
        for name in servers
    ]
    for name in stores:
        best = {
            workload: max(figures[workload, peer]["rate"] for peer in options.only)
            for workload in WORKLOADS
        }
        rows.append(
            [
                f"{name} over the best peer",
                *(f"{figures[w, name]['rate'] / best[w]:.2f}x" for w in WORKLOADS),
                "",
            ]
        )
    title = f"Requests a second, p50 and p99 in ms; {len(reference.table):,} embedding rows"
    common.print_table(title, ["Server", *WORKLOADS, "MB"], rows)
    reached, peak = (
        100 * figures["100 records, 8 connections", "ctrserve"]["rate"] * MULTIPLY_ADDS,
        peak_multiply_adds(),
    )
    print(
        f"\nOver HTTP, float32 reaches {reached / peak:.0%} of the core's "
        f"{2 * peak / 1e9:.0f} GFLOP/s GEMM peak."
    )


if __name__ == "__main__":
    main()
