"""The largest sizes that flags may ask for. Each is well above what is used in practice."""

LIMITS = {
    "hidden_size": 16_384,
    "n_atoms": 10_000,
    "num_quantiles": 10_000,
    "num_policy_quantiles": 10_000,
    "num_cosines": 10_000,
    "batch_size": 1_048_576,
    "n_step": 10_000,
    "num_envs": 65_536,
    "num_steps": 1_048_576,
    "update_epochs": 10_000,
    "eval_episodes": 1_000_000,
    "episodes": 1_000_000,
    "env_workers": 1024,
    "threads": 1024,
    "num_actors": 1024,
}
MOST_UPDATES_A_STEP = 1000
