"""Assign rows to components: by their responsibilities (EM), or by sampled labels (Gibbs)."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxstat._core.numerics import variates
from jaxstat._core.numerics.compiler_workarounds import reduce_all_over_vmap
from jaxstat._core.pytree import static

# Up to this frequency, a row samples each copy's label; above it, the counts from binomials.
MAX_ENUMERATED_WEIGHT = 32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Assigner:
    """Divides the weight of each row of a block among the components."""

    weights: Array
    labels: Array | None
    """Each row's known component, or -1."""
    uniforms: Array | None = None
    """If set, each row samples one label with its uniform."""
    key: Array | None = None
    """If set, `weights` are frequencies and each copy of a row samples a label."""
    max_weight: int | None = static(default=None)
    """An upper bound on those frequencies, which gives their loops a constant length."""
    is_unrolled: bool = static(default=False)
    """Whether sums over the components are unrolled, which a GPU fuses into one kernel."""

    def assign(
        self, log_joint: Float[Array, "components rows"]
    ) -> tuple[Float[Array, "components rows"], Float[Array, " rows"]]:
        """Return each row's weighted responsibilities, and its weighted log density."""
        components = jnp.arange(len(log_joint))[:, None]
        broadcast = jax.tree.map(lambda leaf: leaf[None], dataclasses.replace(self, key=None))
        log_joint = broadcast._mask_by_label(log_joint, components)
        if self.is_unrolled and self.key is None:
            get_responsibilities, log_densities = broadcast._normalize(
                jnp.split(log_joint, len(log_joint)), stores_labels=True
            )
            return get_responsibilities(log_joint, components), log_densities[0]
        maximum = lax.stop_gradient(log_joint.max(0))
        probabilities = jnp.exp(log_joint - maximum[None])
        normalizer = probabilities.sum(0)
        if self.key is not None:
            responsibilities = _sample_counts(
                self.key, probabilities, self.weights, self.max_weight
            )
        elif self.uniforms is not None:
            responsibilities = _encode_one_hot(
                variates.sample_categorical(probabilities, self.uniforms),
                self.weights,
                len(probabilities),
            )
        else:
            responsibilities = probabilities * (self.weights / normalizer)[None]
        return responsibilities, self.weights * (maximum + jnp.log(normalizer))

    def assign_stacked(self, log_joint: Float[Array, "stack rows"]) -> Float[Array, "stack rows"]:
        """Both results of `assign` for EM, stacked. The last row of `log_joint` is a placeholder.

        XLA normalizes in one GPU kernel only if that has a single result, and if each reduction is
        combined at once with its own operand.
        """
        components = lax.broadcasted_iota(jnp.int32, log_joint.shape, 0)
        is_last = components == len(log_joint) - 1
        broadcast = jax.tree.map(lambda leaf: leaf[None], self)
        log_joint = jnp.where(is_last, -jnp.inf, broadcast._mask_by_label(log_joint, components))
        # Each outer maximum equals the reduction inside it.
        maximum = jnp.maximum(log_joint, log_joint.max(0, keepdims=True))
        probabilities = jnp.exp(log_joint - maximum)
        normalizer = jnp.maximum(probabilities, probabilities.sum(0, keepdims=True))
        return broadcast.weights * jnp.where(
            is_last, maximum + jnp.log(normalizer), probabilities / normalizer
        )

    def assign_elementwise(self, log_joint: Sequence[Array]) -> tuple[list[Array], Array]:
        """`assign` for a list with one array for each component. It does not use `key`."""
        log_joint = [
            self._mask_by_label(value, component) for component, value in enumerate(log_joint)
        ]
        get_responsibilities, log_densities = self._normalize(log_joint, stores_labels=False)
        return list(map(get_responsibilities, log_joint, range(len(log_joint)))), log_densities

    def _mask_by_label(self, log_joint: Array, component: Array | int) -> Array:
        if self.labels is None:
            return log_joint
        return jnp.where((self.labels >= 0) & (self.labels != component), -jnp.inf, log_joint)

    def _normalize(
        self, log_joint: Sequence[Array], stores_labels: bool
    ) -> tuple[Callable[[Array, Array | int], Array], Array]:
        """Return the map from a component's log joint and index to its responsibilities."""
        maximum = lax.stop_gradient(functools.reduce(jnp.maximum, log_joint))
        probabilities = [jnp.exp(value - maximum) for value in log_joint]
        normalizer = functools.reduce(jnp.add, probabilities)
        log_densities = self.weights * (maximum + jnp.log(normalizer))
        if self.uniforms is None:
            scale = self.weights / normalizer
            return lambda value, _: jnp.exp(value - maximum) * scale, log_densities
        sampled_labels = variates.sample_categorical_unrolled(probabilities, self.uniforms)
        if stores_labels:
            sampled_labels = lax.optimization_barrier(sampled_labels.astype(jnp.uint8))
        return lambda _, component: jnp.where(
            sampled_labels == component, self.weights, 0
        ), log_densities


def _encode_one_hot(labels: Array, weights: Array, num_components: int) -> Array:
    return jnp.where(labels[None] == jnp.arange(num_components)[:, None], weights[None], 0)


def _sample_counts(
    key: Array, probabilities: Array, weights: Array, max_weight: int | None
) -> Array:
    """Sample one label per copy of each row, from unnormalized `probabilities`."""
    copy_key, binomial_key = jax.random.split(key)

    def sample_uniforms(copy: Array) -> Array:
        return variates.sample_uniform(
            jax.random.fold_in(copy_key, copy), len(weights), probabilities.dtype
        )

    def add_copy(copy: Array, counts: Array) -> Array:
        labels, is_used = (
            variates.sample_categorical(probabilities, sample_uniforms(copy)),
            copy < weights,
        )
        return counts + _encode_one_hot(
            labels, is_used.astype(probabilities.dtype), len(probabilities)
        )

    def sample_binomials() -> Array:
        return variates.multinomial(binomial_key, weights, probabilities, max_weight)

    if max_weight is None:
        return lax.cond(
            reduce_all_over_vmap(weights.max() <= MAX_ENUMERATED_WEIGHT),
            lambda: lax.fori_loop(
                0, weights.max().astype(int), add_copy, jnp.zeros_like(probabilities)
            ),
            sample_binomials,
        )
    if max_weight > MAX_ENUMERATED_WEIGHT:
        return sample_binomials()
    copies = jnp.arange(max_weight)
    labels = variates.sample_categorical_unrolled(
        jnp.split(probabilities, len(probabilities)), jax.vmap(sample_uniforms)(copies)
    )
    labels = lax.optimization_barrier(
        jnp.where(copies[:, None] < weights[None], labels, -1).astype(jnp.int16)
    )
    return (labels[None] == jnp.arange(len(probabilities))[:, None, None]).sum(
        1, dtype=probabilities.dtype
    )
