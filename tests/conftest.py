import os
import random
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from shoal.distributed.layout import Layout
from shoal.sparse import Servers
from shoal.sparse.service.local import local_servers
from tests.workers import Workers

pytest.register_assert_rewrite("tests.closeness", "tests.runs")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as it is imported.


@pytest.fixture
def interpreter():
    """The CPU takes CUDA's code path, with the kernels in Triton's interpreter."""
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("the kernels are compiled for the GPU")
    from stand_in import standing_in  # It imports Triton, so not before the setting above.

    with standing_in():
        yield


@pytest.fixture
def gpu(request):
    """The name of the GPU, or of its stand-in. Mark a test that takes it with `gpu`."""
    if torch.cuda.is_available():
        return "cuda"
    if not os.environ.get("SHOAL_GPU_DRY_RUN"):
        pytest.skip("there is no GPU")
    request.getfixturevalue("interpreter")
    return "cpu"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.getfixturevalue("gpu") if request.param == "cuda" else "cpu"


@pytest.fixture(scope="session", autouse=True)
def data_cache(tmp_path_factory):
    os.environ["SHOAL_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def on(data_cache, tmp_path_factory):
    """`on(layout or size, function, *arguments)` calls the function on that many processes."""
    pools = {}

    def run(layout, function, *arguments, **options):
        size = layout if isinstance(layout, int) else Layout.parse(layout).size()
        if size == 1:
            return [function(*arguments)]
        if size not in pools:
            pools[size] = Workers(size, tmp_path_factory.mktemp("workers"))
        return pools[size].run(function, *arguments, **options)

    yield run
    for pool in pools.values():
        pool.close()


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(os.environ.get("SHOAL_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"the real data is not in {folder}; set SHOAL_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """A small file of sentences from a grammar that a tiny model can learn."""
    draw = random.Random(0).choice
    subjects = ["The cat", "A sailor", "Our neighbour", "The old engine", "Nobody"]
    verbs = ["watches", "repairs", "forgets", "paints", "follows"]
    objects = ["the harbour", "a red kite", "every window", "the café", "seven boats"]
    path = tmp_path_factory.mktemp("text") / "sentences.txt"
    lines = (f"{draw(subjects)} {draw(verbs)} {draw(objects)}.\n" for _ in range(600))
    path.write_text("".join(lines), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def hub():
    """`hub(name)` skips the test unless that model can be had from the Hugging Face hub."""
    from huggingface_hub import hf_hub_download

    def require(name):
        try:
            hf_hub_download(name, "config.json")
        except OSError as error:
            pytest.skip(f"{name} cannot be downloaded: {type(error).__name__}")

    return require


@pytest.fixture(scope="session")
def addresses():
    """Three real servers, without a token, that the tests share."""
    with local_servers(3, token="") as started:
        yield started


@pytest.fixture
def servers(addresses, request):
    """`servers(n)` gives the first n of them, or None for 0, in a namespace that is the test's."""

    def first(count):
        namespace = f"{request.node.nodeid} on {count}"
        return Servers(addresses[:count], namespace=namespace) if count else None

    return first
