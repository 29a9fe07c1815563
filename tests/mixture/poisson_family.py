"""A mixture of independent Poisson counts with a Gamma prior: a minimal `ComponentFamily`."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy import special, stats

from jaxstat._core.pytree import pytree
from jaxstat.mixture._model.update import compute_log_weight_mode
from jaxstat.mixture._protocol import (
    ComponentFamily,
    LocalCoordinates,
    Mixture,
    ParameterDistribution,
    SufficientStatistics,
    get_family,
)


@pytree
class PoissonMixture(Mixture):
    log_weights: Array
    rates: Array
    dim = property(lambda self: self.rates.shape[-1])


@pytree
class PoissonStatistics(SufficientStatistics):
    counts: Array
    sums: Array


@pytree
class DirichletGamma(ParameterDistribution):
    concentration: Array
    gamma_shapes: Array
    gamma_rates: Array

    def mode(self):
        rates = jnp.maximum(self.gamma_shapes - 1, 1e-6) / jnp.maximum(self.gamma_rates, 1e-6)
        return PoissonMixture(compute_log_weight_mode(self.concentration - 1), rates)

    def sample(self, key):
        weight_key, rate_key = jax.random.split(key)
        log_weights = jax.nn.log_softmax(jax.random.loggamma(weight_key, self.concentration))
        rates = jax.random.gamma(rate_key, self.gamma_shapes) / self.gamma_rates
        return PoissonMixture(log_weights, rates)


class PoissonCoordinates(LocalCoordinates):
    def encode(self, model):
        logits = model.log_weights - self.reference.log_weights
        offsets = jnp.sqrt(self.reference.rates) * jnp.log(model.rates / self.reference.rates)
        return jnp.column_stack([logits, offsets])

    def decode(self, point):
        rates = self.reference.rates * jnp.exp(point[:, 1:] / jnp.sqrt(self.reference.rates))
        return PoissonMixture(jax.nn.log_softmax(self.reference.log_weights + point[:, 0]), rates)

    def estimate_rounding_error(self):
        scales = [1 - self.reference.log_weights, jnp.sqrt(self.reference.rates)]
        return 4 * jnp.finfo(self.reference.dtype).eps * jnp.column_stack(scales)


@dataclasses.dataclass(frozen=True)
class PoissonFamily(ComponentFamily):
    def compute_log_joint(self, model, rows, observed_mask=None, max_missing=0):
        log_pmf = stats.poisson.logpmf(rows.rounded()[None], model.rates[..., None])
        return model.log_weights[:, None] + log_pmf.sum(1)

    def accumulate_statistics(self, model, rows, responsibilities):
        sums = jnp.matmul(responsibilities, rows.rounded().T, precision="highest")
        return PoissonStatistics(responsibilities.sum(1), sums)

    def update_posterior(self, prior, statistics, dataset):
        increments = DirichletGamma(statistics.counts, statistics.sums, statistics.counts[:, None])
        return jax.tree.map(jnp.add, prior or DirichletGamma(1, 1, 0), increments)

    def compute_log_prior(self, prior, model):
        log_pdf = stats.gamma.logpdf(model.rates, prior.gamma_shapes, scale=1 / prior.gamma_rates)
        return stats.dirichlet.logpdf(model.weights, prior.concentration) + log_pdf.sum()

    def initialize_model(self, log_weights, seed_rows, residual_std, dataset):
        return PoissonMixture(log_weights, seed_rows.rounded() + 0.5)

    def make_coordinates(self, reference):
        return PoissonCoordinates(reference)

    def make_divergence(self, reference):
        def compute_divergence(model):
            divergences = special.kl_div(model.rates[None], reference.rates[:, None]).sum(2)
            return model.weights[None] * (divergences - reference.log_weights[:, None])

        return compute_divergence

    def average_models(self, models, reference):
        weights = models.weights[..., None]
        rates = (weights * models.rates).sum(0) / weights.sum(0)
        return PoissonMixture(jnp.log(models.weights.mean(0)), rates)

    def get_sort_keys(self, model):
        return [model.rates[:, 0]]

    def count_parameters(self, num_components, dim, fixed_names=(), structure_index=None):
        return num_components * dim + (num_components - 1) * ("weights" not in fixed_names)


@get_family.register
def get_poisson_family(value: PoissonMixture | DirichletGamma):
    return PoissonFamily()
