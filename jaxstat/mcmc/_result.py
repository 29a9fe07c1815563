"""`Run`: the draws of many chains, with their convergence diagnostics."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Self

import jax
import numpy as np
from jaxtyping import PyTree

from jaxstat._core.pytree import (
    construct_unchecked,
    count_bytes,
    pytree,
    replace,
    static,
    tree_concatenate,
    tree_unflatten_like,
)
from jaxstat._core.table import Table, TableMixin, flatten_by_name, list_element_names
from jaxstat._core.tracing import is_concrete, is_key
from jaxstat._core.types import ArrayLike, HostOrDeviceArray
from jaxstat._core.validation.arguments import validate_integer, warn_convergence
from jaxstat.mcmc._config import SamplingConfig
from jaxstat.mcmc._convergence import (
    MIN_ESS,
    ConvergenceCriteria,
    ConvergenceReport,
    compute_rhat_limit,
    diagnose_draws,
    diagnose_online_summary,
)
from jaxstat.mcmc._convergence_messages import describe_nonfinite_chains, describe_unconverged_run
from jaxstat.mcmc._diagnostics import put_on_device_of
from jaxstat.mcmc._loop import advance_chains
from jaxstat.mcmc._online_moments import OnlineMoments, compute_online_columns, count_finite_draws
from jaxstat.mcmc._state import SamplerState, get_segment_shapes
from jaxstat.mcmc._summary import export_to_arviz, summarize_draws

if TYPE_CHECKING:
    from xarray import DataTree


@pytree
class Run(TableMixin):
    """Draws from many chains."""

    draws: PyTree
    """The stored values of each state, with leading chain and draw axes."""
    convergence: ConvergenceReport
    online_moments: dict[str, OnlineMoments] | None
    sampler_state: SamplerState
    plan: SamplingConfig = static()
    """The run's options, with the final `num_warmup`, `num_draws` and `thin`."""

    @property
    def converged(self) -> HostOrDeviceArray:
        """Whether R-hat and ESS meet their limits, with nothing non-finite, stuck or outlying."""
        return self.convergence.converged

    @property
    def max_rhat(self) -> HostOrDeviceArray:
        """The largest R-hat of any scalar, which is nested if there are superchains."""
        return self.convergence.max_rhat

    @property
    def rhat_limit(self) -> HostOrDeviceArray:
        """The largest R-hat that `converged` allows."""
        return self.convergence.rhat_limit

    @property
    def min_ess(self) -> HostOrDeviceArray:
        """The smallest bulk or tail ESS of any scalar. Far from its limit it is approximate."""
        return self.convergence.min_ess

    @property
    def table(self) -> Table:
        """The `summary` of all variables."""
        return self.summary()

    def summary(self, var_names: str | Sequence[str] | None = None) -> Table:
        """Tabulate posterior means, 95% intervals and diagnostics.

        Args:
            var_names: the variables to include; by default all.

        Returns:
            A table with one row per element of each variable.

        Raises:
            ValueError: if a name is unknown, or the draws are traced.
        """
        variables = self._get_variables()
        return summarize_draws(
            variables,
            var_names,
            self.plan.num_superchains,
            self.plan.executor,
            online_moments=self.online_moments,
            fixed_masks=self._get_fixed_masks(variables),
        )

    def to_arviz(
        self,
        *,
        dims: Mapping[str, Sequence[str]] | None = None,
        coords: Mapping[str, ArrayLike] | None = None,
    ) -> "DataTree":
        """Export the draws to ArviZ.

        Args:
            dims: the names of each variable's axes after the chain and the draw.
            coords: the labels along each named axis.

        Returns:
            A `DataTree` whose observed data is the run's `data`.
        """
        groups = {
            "posterior": self._get_variables(),
            "observed_data": flatten_by_name(self.sampler_state.data, "data"),
        }
        return export_to_arviz(groups, dims, coords)

    def resume(self, num_draws: int) -> Self:
        """Continue the chains, with the same result as one longer run.

        Args:
            num_draws: the number of additional draws per chain.

        Returns:
            A new run with the old and the new draws.

        Raises:
            ValueError: if the run had `num_stored`, or the draws exceed the device's memory.
        """
        num_draws = validate_integer("num_draws", num_draws)
        if self.online_moments is not None:
            raise ValueError("A run with num_stored cannot be extended: it has discarded draws.")
        total_draws = self.plan.num_draws + num_draws
        max_draws = None if self.plan.max_draws is None else total_draws
        config = dataclasses.replace(self.plan, num_draws=total_draws, max_draws=max_draws)
        bytes_per_draw = count_bytes(get_segment_shapes(self.sampler_state, 1)) // config.num_chains
        config.validate_memory(bytes_per_draw, self.draws)
        state, new_draws = advance_chains(
            self.sampler_state, config.executor, num_warmup=0, num_draws=num_draws, thin=config.thin
        )
        old_draws = self._get_raw_draws()
        draws = tree_concatenate(old_draws, tree_unflatten_like(old_draws, new_draws), axis=1)
        run = self._postprocess(state, draws, config)._diagnose()
        run._warn_if_not_converged(self.sampler_state)
        return run

    def __repr__(self) -> str:
        fields = f"num_chains={self.plan.num_chains}, num_draws={self.plan.num_draws}"
        if isinstance(self.max_rhat, jax.Array) and is_concrete(self.max_rhat):
            max_rhat = np.round(np.asarray(self.max_rhat, float), 3)
            fields += f", converged={self.converged}, max_rhat={max_rhat}"
        return f"{type(self).__name__}({fields})"

    def _is_unbatched(self) -> bool:
        return not self.max_rhat.ndim

    # A model's subclass overrides the methods from here to `_get_convergence_hint`.

    @classmethod
    def _postprocess(
        cls,
        state: SamplerState,
        raw_draws: PyTree,
        config: SamplingConfig,
        reference: PyTree = None,
        **fields: object,
    ) -> Self:
        """Build an undiagnosed run from the transition's draws, with a subclass's `fields`."""
        return construct_unchecked(
            cls,
            draws=raw_draws,
            convergence=None,
            online_moments=None,
            sampler_state=state,
            plan=config,
            **fields,
        )

    @classmethod
    def _compute_reference(
        cls, state: SamplerState, raw_draws: PyTree, config: SamplingConfig
    ) -> PyTree:
        """Return the `reference` with which `_postprocess` treats all segments consistently."""
        return None

    def _get_raw_draws(self) -> PyTree:
        """Return the draws with the structure of `Transition.extract_draw`."""
        return self.draws

    def _get_variables(self) -> dict[str, HostOrDeviceArray]:
        """Return the draws by name, without any random keys."""
        variables = flatten_by_name(self.draws, "state")
        return {name: draws for name, draws in variables.items() if not is_key(draws)}

    def _get_monitored_variables(self) -> dict[str, HostOrDeviceArray]:
        """Return the variables to diagnose, which may be rescaled and omit repeated scalars."""
        return self._get_variables()

    def _get_element_names(self, name: str, shape: tuple[int, ...]) -> list[str]:
        """Return the names, for warnings, of the scalars of a diagnosed variable."""
        return list_element_names(name, shape)

    def _get_fixed_masks(self, variables: Mapping[str, HostOrDeviceArray]) -> dict[str, np.ndarray]:
        """Return which elements of each variable may be constant by design."""
        shapes = {name: draws.shape[2:] for name, draws in variables.items()}
        return make_element_masks(self.plan.fixed, shapes)

    def _get_convergence_hint(self) -> str:
        """Return the last sentence of the convergence warning."""
        return "Chains that still disagree are in different modes."

    def _get_diagnosed_variables(self) -> dict[str, HostOrDeviceArray]:
        has_all_draws = self.online_moments is None
        return self._get_monitored_variables() if has_all_draws else self._get_variables()

    def _diagnose(self) -> Self:
        """Return the run with its `convergence`, computed from the online moments if it has any."""
        config, variables = self.plan, self._get_diagnosed_variables()
        rhat_limit = config.target_rhat or compute_rhat_limit(
            config.num_chains, config.num_draws, config.num_superchains
        )
        ess_limit = config.target_ess or MIN_ESS
        criteria = ConvergenceCriteria(rhat_limit, ess_limit, config.num_superchains)
        is_fixed = np.concatenate(list(self._get_fixed_masks(variables).values()), axis=None)
        arrays = list(variables.values())
        if self.online_moments is None:
            report = diagnose_draws(arrays, is_fixed, criteria, config.executor.local)
        else:
            columns = compute_online_columns(self.online_moments, variables, config.num_superchains)
            report = diagnose_online_summary(columns, arrays, is_fixed, criteria)
        if is_concrete(report):
            report = put_on_device_of(report, jax.tree.leaves(self.draws)[0])
        return replace(self, convergence=report)

    def _warn_if_not_converged(self, initial_state: SamplerState) -> None:
        """Warn with the reasons. `initial_state` serves to find the first non-finite step."""
        if not is_concrete(self.convergence) or self.converged:
            return
        report, variables = jax.device_get(self.convergence), self._get_diagnosed_variables()
        if report.is_finite:
            names = [
                element_name
                for name, draws in variables.items()
                for element_name in self._get_element_names(name, draws.shape[2:])
            ]
            hint = self._get_convergence_hint()
            warn_convergence(describe_unconverged_run(report, names, self.plan, hint))
            return
        num_finite = {
            name: np.asarray(self.online_moments[name].num_finite)
            if self.online_moments is not None
            else count_finite_draws(np.asarray(draws))
            for name, draws in variables.items()
        }
        warn_convergence(describe_nonfinite_chains(num_finite, self.plan, initial_state))


def make_element_masks(
    names: tuple[str, ...], shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, np.ndarray]:
    """Return a mask for each variable, which is true at the variables and elements in `names`."""
    masks = {name: np.full(shape, name in names) for name, shape in shapes.items()}
    unknown_names = set(names) - shapes.keys()
    for name, shape in shapes.items():
        if any(unknown_name.startswith(f"{name}[") for unknown_name in unknown_names):
            element_names = list_element_names(name, shape)
            masks[name] |= np.isin(element_names, names).reshape(shape)
            unknown_names -= set(element_names)
    if unknown_names:
        raise ValueError(
            f"fixed must name variables or their elements, but {sorted(unknown_names)} are not "
            f"among those with shapes {dict(shapes)}."
        )
    return masks
