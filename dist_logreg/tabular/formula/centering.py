"""Center the numbers in an interaction, where the model's other terms make up the difference.

For columns far from zero, x·z is nearly a combination of x, z and 1. A penalty would then suppress
the interaction, and a test of the rank would take it for aliased.
"""

from collections.abc import Container, Sequence
from dataclasses import replace

from dist_logreg.tabular.encoding.features.base import Feature
from dist_logreg.tabular.encoding.features.category import CategoryFeature
from dist_logreg.tabular.encoding.features.number import NumberFeature
from dist_logreg.tabular.encoding.features.product import ProductFeature

_MAX_CENTERED_FACTORS = 8  # each subset of them needs a term


def center_products(
    features: Sequence[Feature], must_convert: bool, bounded_names: Container[str] = ()
) -> list[Feature]:
    """Return `features`, with each product centered if the model has all of its margins.

    With `must_convert`, their terms must also correspond, so that `coef_` can be stated for the
    uncentered columns. The numbers' own centers are zero in a model without an intercept.
    The features in `bounded_names` are no margins, because the conversion would add to them.
    """
    by_name = {feature.name: feature for feature in features if feature.name not in bounded_names}

    def center_product(feature: ProductFeature) -> ProductFeature:
        centered = feature.with_centered_factors()
        if sum(bool(factor.center) for factor in centered.numeric_factors) > _MAX_CENTERED_FACTORS:
            return feature
        has_margins = all(
            name in by_name and (not must_convert or _has_same_terms(feature, by_name[name]))
            for name, _ in centered.list_margins()
            if name
        )
        return centered if has_margins else feature

    return [center_product(item) if isinstance(item, ProductFeature) else item for item in features]


def copy_aliased(sources: Sequence[Feature], features: Sequence[Feature]) -> list[Feature]:
    """Return `features` without the terms that their counterparts in `sources` lack."""
    return [
        replace(feature, aliased=source.aliased)
        if isinstance(feature, ProductFeature) and isinstance(source, ProductFeature)
        else feature
        for source, feature in zip(sources, features, strict=True)
    ]


def _has_same_terms(feature: ProductFeature, margin: Feature) -> bool:
    """Return whether the terms of `feature` are, in order, multiples of the first of `margin`."""
    if isinstance(margin, CategoryFeature):
        return margin.reference is None and not feature.bucket_count
    return isinstance(margin, NumberFeature | ProductFeature)
