"""The kinds of attack. Their code, with torch and ART, is imported only when one is parsed."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module, resources
from typing import Any

from omegaconf import OmegaConf

from btdsec.attacks.outcome import Attack
from btdsec.conf.schema import one_of

KINDS = {
    "evasion": "evasion.attack.Evasion",
    "comparison": "evasion.comparison.Comparison",
    "inversion": "stealing.inversion.Inversion",
    "distillation": "stealing.distillation.Distillation",
}


def kind_of(keys: Mapping[str, Any]) -> str:
    kind = str(keys.get("kind", "evasion"))
    one_of(kind, KINDS, "attack.kind")
    return kind


def needs_data(keys: Mapping[str, Any]) -> bool:
    return kind_of(keys) != "inversion"


def needs_classes(keys: Mapping[str, Any]) -> bool:
    return kind_of(keys) in ("inversion", "distillation") or keys.get("target_class") is not None


def only_queries(keys: Mapping[str, Any]) -> bool:
    return kind_of(keys) == "evasion" and keys.get("access", "weights") != "weights"


def own_keys(keys: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if key != "kind"}


def parse_attack(keys: Mapping[str, Any]) -> Attack:
    module, _, name = KINDS[kind_of(keys)].rpartition(".")
    return getattr(import_module(f"btdsec.attacks.{module}"), name).parse(own_keys(keys))


def attack_keys(attack: str | Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a file in conf/attack that stands alone, or of a mapping, with some changed."""
    if not isinstance(attack, str):
        return {**attack, **changes}
    folder = resources.files("btdsec.conf") / "attack"
    one_of(attack, sorted({file.name.removesuffix(".yaml") for file in folder.iterdir()} - {"compare"}), "attack")
    keys = OmegaConf.merge(OmegaConf.create((folder / f"{attack}.yaml").read_text()), dict(changes))
    return OmegaConf.to_container(keys, resolve=True)  # type: ignore[return-value]
