"""An audit's page, in a real browser."""

import pytest
import torch
from tpgate_tap import Tap


@pytest.mark.parametrize("count", [300, pytest.param(10_000, marks=pytest.mark.long)])
def test_it_begins_with_the_engine_groups_findings_and_filters(gate, model, browse, count):
    ids = torch.randint(256, (count, 4), generator=torch.Generator().manual_seed(0))
    with Tap(model, gate.home / "run", case="<i>"):
        for batch in ids[:-30].split(90):
            model(batch)
        model.model.layers[1].mlp.down_proj.weight.data *= 1.2
        model(ids[-30:])
    done = gate.judged("audit", "run").exits(1)
    page = browse(done.folder, viewport={"width": 1100, "height": 900})

    tops = [page.locator(it).first.bounding_box()["y"] for it in ("#engine", "#covered", ".case")]
    assert tops == sorted(tops) and torch.__version__ in page.locator("#engine").inner_text()
    assert "Not checked: collective" in page.locator("#covered").inner_text()
    assert page.locator(".finding").count() == 1 and "29 more like it" in page.inner_text(".alike")
    assert (
        " ms" not in page.content() and "decode, ms" not in (done.folder / "summary.md").read_text()
    )
    for plot in ("#position", "#time"):
        bound, beyond = (page.locator(f"{plot} .{it}").bounding_box() for it in ("bound", "beyond"))
        assert beyond["y"] + beyond["height"] <= bound["y"] + 4

    shown = page.locator(".case:not([hidden])")
    assert shown.count() == 200
    page.get_by_label("filter").fill("layer 1 MLP")
    assert shown.count() == 30 and page.inner_text("output") == "30 of 30 shown"
    page.get_by_label("filter").fill(f"<i>-{count - 31} ")
    assert f"<i>-{count - 31}" in shown.locator(".name").all_inner_texts()
    page.get_by_label("verdict").select_option("fail")
    assert shown.count() == 0
