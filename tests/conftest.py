import gc


def pytest_sessionstart(session):
    plugins = session.config.pluginmanager
    if not plugins.has_plugin(
        "dsession"
    ):  # xdist's controller runs no test, and is spared the slow imports
        plugins.import_plugin("common")


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all that torch and transformers have imported
    gc.set_threshold(20_000)
