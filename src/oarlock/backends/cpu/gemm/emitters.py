"""Which loops go with which tile."""

from __future__ import annotations

from oarlock.backends.cpu.gemm.contraction import Contraction
from oarlock.backends.cpu.gemm.paired_product import PairedProduct
from oarlock.backends.cpu.gemm.paired_tile import PairedTile
from oarlock.backends.cpu.gemm.product import Product
from oarlock.backends.cpu.gemm.rounded_rows import RoundingProduct, RoundingTile
from oarlock.backends.cpu.gemm.scaled_blocks import BlockRoundingProduct, BlockScaledTile
from oarlock.backends.cpu.kernel import Kernel
from oarlock.backends.fusion.sites import Site


def emitter_for(k: Kernel, site: Site, c: Contraction) -> Product:
    match c.tile:
        case PairedTile():
            return PairedProduct(k, site, c, c.tile)
        case RoundingTile():
            return RoundingProduct(k, site, c, c.tile)
        case BlockScaledTile() if c.tile.rounds:
            return BlockRoundingProduct(k, site, c, c.tile)
    return Product(k, site, c)
