"""From the options to a family with its link."""

from passglm.model.options import Options
from passglm_workers.errors import InputError, suggestion
from passglm_workers.families import FAMILIES, Family

# R's names.
_ALIASES = {"1/mu^2": "inverse_squared", "Gamma": "gamma", "inverse.gaussian": "inverse_gaussian"}


def build_family(options: Options) -> Family:
    name = _ALIASES.get(options.family, options.family)
    if name not in FAMILIES:
        raise InputError(f"There is no family {name!r}. {suggestion(name, FAMILIES)}")
    kind = FAMILIES[name]
    links = {link.name: link for link in kind.links}
    link = kind.links[0].name if options.link is None else _ALIASES.get(options.link, options.link)
    if link not in links:
        raise InputError(
            f"The {name} family has no link {link!r}: its mean must stay in the family's range. Choose from "
            f"{', '.join(links)}."
        )
    family = kind(links[link], _constant(kind, options))
    _require_support(family, options)
    return family


def _constant(kind: type[Family], options: Options) -> float:
    for owner in FAMILIES.values():
        if owner is not kind and owner.chosen and getattr(options, owner.chosen.option, None) is not None:
            raise InputError(f"--{owner.chosen.option} belongs to the {owner.name} family, not {kind.name}. Remove it.")
    if kind.chosen is None:
        return 0.0
    value, (low, high) = getattr(options, kind.chosen.option, None), kind.chosen.bounds
    if value is not None and not low < value < high:
        raise InputError(f"--{kind.chosen.option} must lie strictly between {low:g} and {high:g}, not {value!r}.")
    return float(kind.chosen.default if value is None else value)


def _require_support(family: Family, options: Options) -> None:
    if options.method == "chebyshev" and family.link.name != family.chebyshev_link:
        models = ", ".join(f"{kind.name} ({kind.chebyshev_link})" for kind in FAMILIES.values() if kind.chebyshev_link)
        raise InputError(f"The chebyshev method fits {models}. Use the default method for this model.")
    if options.method == "isgd" and not family.link.is_natural:
        natural = family.natural_link.name
        raise InputError(f"The isgd method needs --link {natural} for this family. Or use the default method.")
    if options.trials is not None and family.highest != 1:
        raise InputError(f"--trials belongs to the binomial family, not {family.name}. Use --weights or --offset.")
    if options.errors == "quasi" and family.of_residual and family.is_shaped:
        raise InputError(f"The {family.name} family has no Pearson dispersion for quasi errors. Use --errors robust.")
