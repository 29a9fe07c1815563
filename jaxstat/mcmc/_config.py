"""The validated sizes and stopping rule of a run."""

import dataclasses

from jaxstat._core.execution import Executor
from jaxstat._core.execution.memory import check_device_memory, get_device_memory
from jaxstat._core.tracing import is_concrete
from jaxstat._core.validation.arguments import validate_integer
from jaxstat._core.validation.arrays import validate_scalar
from jaxstat.mcmc._diagnostic_formulas import MIN_DRAWS
from jaxstat.mcmc._diagnostics import validate_num_superchains

DEFAULT_NUM_DRAWS = 1000
# The default `max_draws`, as a multiple of `num_draws`: with a target, and without one.
MAX_TARGET_GROWTH, MAX_THIN_GROWTH = 16, 100
# Steps are counted in int32.
MAX_STEPS = 2**31 - 1
# Stored draws are copied while they are transposed, relabeled and diagnosed.
NUM_DRAW_COPIES = 3
# Online moments are four float64 values per float32 value of a draw.
ONLINE_MOMENTS_SIZE_FACTOR = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingConfig:
    """The options of `mcmc.run` that all samplers share, after validation."""

    num_chains: int
    num_superchains: int | None
    num_warmup: int
    num_draws: int
    thin: int
    executor: Executor
    num_stored: int | None = None
    """The stored draws per chain, if the others enter only the online moments."""
    target_ess: float | None = None
    target_rhat: float | None = None
    max_draws: int | None = None
    """With a target, the limit on `num_draws`. Without one it is set only if the run extends
    itself, and limits `num_draws` times the factor by which `thin` grows."""
    column_names: tuple[str | int, ...] | None = None
    fixed: tuple[str, ...] = ()
    """The variables and elements that are constant by design, which the diagnostics skip."""

    @property
    def has_target(self) -> bool:
        return self.target_ess is not None or self.target_rhat is not None

    @property
    def is_self_extending(self) -> bool:
        """Whether an unconverged eager run continues with a larger `num_warmup` and `thin`."""
        return self.max_draws is not None and not self.has_target

    @property
    def num_steps(self) -> int:
        """The steps per chain, including warm-up."""
        return self.num_warmup + self.num_draws * self.thin

    @property
    def num_starts(self) -> int:
        """The number of distinct initial states."""
        return self.num_superchains or self.num_chains

    def get_identity(self) -> tuple[float | None, ...]:
        """Return the options that determine the draws, for a checkpoint's checksum.

        Their order and the `None` placeholders are part of the checkpoint format.
        """
        sizes = self.num_chains, self.num_draws, self.num_stored, self.num_superchains
        targets = self.target_ess, self.target_rhat
        return None, None, None, *sizes, self.num_warmup, *targets, None, self.thin

    def validate_memory(
        self, bytes_per_draw: int, inputs: object, bytes_per_state: int = 0
    ) -> "SamplingConfig":
        """Return the config with a target's default `max_draws`, limited by the device's memory.

        Raises:
            ValueError: if the states or the draws exceed the memory of the device of `inputs`.
        """
        config, num_copies = self, NUM_DRAW_COPIES * self.num_chains
        if self.has_target and self.max_draws is None:
            local_memory = get_device_memory(self.executor.get_device(inputs))
            memory = min(self.executor.processes.all_gather_object(local_memory))
            capacity = memory // max(2 * num_copies * bytes_per_draw, 1)
            default_max_draws = max(
                self.num_draws, min(MAX_TARGET_GROWTH * self.num_draws, capacity)
            )
            config = dataclasses.replace(self, max_draws=default_max_draws)
        max_draws = config.max_draws if config.has_target and config.max_draws else self.num_draws
        if self.num_warmup + max_draws * self.thin > MAX_STEPS:
            raise ValueError("num_warmup + num_draws * thin must be below 2**31 steps per chain.")

        if self.num_stored is not None:
            bytes_per_state += ONLINE_MOMENTS_SIZE_FACTOR * bytes_per_draw
        check_device_memory(
            num_copies * bytes_per_state,
            f"The states of {self.num_chains:,} chains",
            "Lower num_chains.",
            inputs,
        )
        num_stored = self.num_stored or max_draws
        check_device_memory(
            num_copies * num_stored * bytes_per_draw,
            f"{self.num_chains:,} chains of {num_stored:,} draws, at {bytes_per_draw:,} bytes per "
            "draw,",
            "Lower num_chains or num_draws; raise thin, which runs longer without storing more; or "
            "pass a small num_stored, which replaces the other draws by running summaries.",
            inputs,
        )
        return config


def validate_config(
    executor: Executor,
    *,
    num_chains: int,
    num_warmup: int,
    num_draws: int | None,
    default_num_draws: int = DEFAULT_NUM_DRAWS,
    num_superchains: int | None = None,
    thin: int = 1,
    num_stored: int | None = None,
    target_ess: float | None = None,
    target_rhat: float | None = None,
    max_draws: int | None = None,
    column_names: tuple[str | int, ...] | None = None,
) -> SamplingConfig:
    """Validate the options of `mcmc.run`. Without `num_draws` or a target, a run extends itself."""
    num_chains = validate_integer("num_chains", num_chains)
    has_default_length = num_draws is None
    num_draws = default_num_draws if num_draws is None else validate_integer("num_draws", num_draws)
    if num_superchains is not None:
        num_superchains = validate_num_superchains(num_superchains, num_chains, num_draws)

    has_target = target_ess is not None or target_rhat is not None
    if max_draws is not None:
        max_draws = validate_integer("max_draws", max_draws)
        if not (has_target or has_default_length):
            raise ValueError(
                "max_draws limits a run that extends itself: omit num_draws, or pass target_ess or "
                "target_rhat."
            )
        num_draws = min(num_draws, max_draws)
    elif has_default_length and not has_target:
        max_draws = MAX_THIN_GROWTH * num_draws

    if num_stored is not None:
        num_stored = validate_integer("num_stored", num_stored)
        if has_target:
            raise ValueError("target_ess and target_rhat need all draws: use thin, not num_stored.")
        if num_chains < 2 or num_stored > num_draws:
            raise ValueError("num_stored must be at most num_draws, and needs at least 2 chains.")
    if (has_target or num_stored is not None) and num_draws < MIN_DRAWS:
        raise ValueError(
            f"target_ess, target_rhat and num_stored need at least {MIN_DRAWS} draws per chain."
        )
    return SamplingConfig(
        num_chains=num_chains,
        num_superchains=num_superchains,
        num_warmup=validate_integer("num_warmup", num_warmup, 0),
        num_draws=num_draws,
        thin=validate_integer("thin", thin),
        executor=executor,
        num_stored=num_stored,
        target_ess=_validate_target("target_ess", target_ess, lower_bound=0),
        target_rhat=_validate_target("target_rhat", target_rhat, lower_bound=1),
        max_draws=max_draws,
        column_names=column_names,
    )


def _validate_target(name: str, value: float | None, lower_bound: int) -> float | None:
    if value is None:
        return None
    if not is_concrete(value):
        raise ValueError(f"{name} determines array shapes, so it cannot be traced.")
    requirement = f"above {lower_bound}"
    return float(
        validate_scalar(name, value, lambda v: (v > lower_bound) & (v < 1e18), requirement)
    )
