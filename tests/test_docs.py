"""Every Python snippet of the README and the docs runs. Those of one page share their names."""

import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import autobatch
from tests.rigs.pool import ROOT

PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


def snippets(name):
    return re.findall(r"^```python\n(.*?)^```", PAGES[name].read_text(), re.DOTALL | re.MULTILINE)


def run_page(name):
    """The names are those that the docs take the reader to have."""
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(2)))
    loader = DataLoader(TensorDataset(torch.randn(64, 8), torch.randint(8, (64,))), 16)
    names = {"autobatch": autobatch, "torch": torch, "F": F, "DataLoader": DataLoader, "device": "cpu"}
    names |= {"model": model, "loader": loader, "optimizer": torch.optim.AdamW(model.parameters())}
    assert snippets(name)
    if "attach(trainer)" in PAGES[name].read_text():
        from tests.trainers.runs import causal  # the other pages also run without Transformers

        names["trainer"] = causal()
    for index, snippet in enumerate(snippets(name)):
        exec(compile(snippet, f"{name}, snippet {index + 1}", "exec"), names)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [name for name in PAGES if snippets(name) and name != "distributed.md"])
def test_snippets(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    run_page(name)


@pytest.mark.ranks(2)
def test_distributed_snippets():
    run_page("distributed.md")


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[name].read_text()):
        target = PAGES[name].parent / (path or name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
