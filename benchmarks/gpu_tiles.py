"""Each product of a model under each tile, beside cuBLAS: python -m benchmarks.gpu_tiles [MODEL]

Times are in microseconds, with L2 flushed. A star marks the tile that the engine would choose.
"""

import sys
from functools import partial

import torch
from triton.testing import do_bench

from benchmarks.gpu import MODELS
from headrace.backends.cuda.device import Device
from headrace.backends.cuda.product import Product, choose_tile, tiles_for
from headrace.backends.cuda.step import RowSet
from headrace.backends.cuda.weights import Matrix


def compare(device, rows, outputs, inputs):
    x, w, y = (
        torch.randn(shape, device=device.place, dtype=torch.bfloat16)
        for shape in ((rows, inputs), (1, outputs, inputs), (rows, outputs))
    )
    count = torch.tensor([rows], device=device.place, dtype=torch.int32)
    product = Product(device, x, Matrix(w, None), y, RowSet(count, rows, False))
    cells = [f"cuBLAS {1e3 * do_bench(partial(torch.mm, x, w[0].T, out=y), 5, 20):.1f}"]
    for tile in tiles_for(rows, fp8=False):
        [launch] = product.under(tile, rows)
        star = "*" * (tile == choose_tile(rows, outputs, device.processors, False))
        cells.append(f"{tile.rows}x{tile.columns}{star} {1e3 * do_bench(launch, 5, 20):.1f}")
    print(f"{rows:5} x {inputs:5} -> {outputs:5}:", ", ".join(cells), flush=True)


def main(name="llama-8b"):
    model, device = MODELS[name], Device.find()
    hidden, inner = model["hidden_size"], model["intermediate_size"]
    queries, keys = (
        model["head_dim"] * model[f"num_{k}_heads"] for k in ("attention", "key_value")
    )
    for rows in (1, 32, 64, 256, 8192):
        for shape in (
            (queries + 2 * keys, hidden),
            (hidden, queries),
            (2 * inner, hidden),
            (hidden, inner),
        ):
            compare(device, rows, *shape)


if __name__ == "__main__":
    main(*sys.argv[1:])
