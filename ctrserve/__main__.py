import atexit
import gc

from model_store.common.processes import quick_imports


def main() -> None:
    atexit.register(gc.freeze)  # The last collection would only free what the exit frees anyway.
    with quick_imports():
        from ctrserve.cli import run

    run()


if __name__ == "__main__":
    main()
