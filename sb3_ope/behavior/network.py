"""Cross-fitted behavior cloning: each step is scored by a small network that was not trained on it."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from sb3_ope.policies.distributions import Categorical, Gaussian

_LAYER_WIDTH = 64  # that of the default MlpPolicy of PPO and DQN
_BATCH_SIZE = 256  # SAC's default
# Heuristic: a high rate with weight averaging converges within a few CPU seconds.
_LEARNING_RATE = 0.01
_AVERAGING_DECAY = 0.95
_MAX_UPDATE_COUNT = 1500
# Heuristic: stop after 250 updates that improve the validation loss by less than 0.2% in probability per step.
_VALIDATION_INTERVAL = 25
_MAX_STALLED_VALIDATIONS = 10
_MIN_IMPROVEMENT = 0.002
_MAX_VALIDATION_STEPS = 4096
_LOG_STD_RANGE = (-6.0, 3.0)  # heuristic, in units of the actions' std: keeps the loss of noiseless actions finite
_PREDICTION_BATCH_SIZE = 2**16

LossFunction = Callable[[Tensor, Tensor], Tensor]  # of the outputs at some steps, and the indices of those steps


def fit_categorical(features: np.ndarray, actions: np.ndarray, action_count: int, folds: np.ndarray) -> Categorical:
    labels = torch.tensor(actions)
    marginal_logits = torch.log(torch.bincount(labels, minlength=action_count) + 0.5)
    logits = _cross_fit(
        features, folds, marginal_logits, lambda outputs, steps: nn.functional.cross_entropy(outputs, labels[steps])
    )
    # n steps cannot show that an action's probability is below about 1 / n, so one uniform pseudo-step is added.
    return Categorical((logits.softmax(dim=1).numpy() * len(actions) + 1 / action_count) / (len(actions) + 1))


def fit_gaussian(
    features: np.ndarray, actions: np.ndarray, folds: np.ndarray, low: np.ndarray, high: np.ndarray, *, squashed: bool
) -> Gaussian:
    """Censored (Tobit) regression: an action on a bound shows only that its sample lay beyond the bound."""
    bound_signs = torch.tensor((actions == high).astype(np.float32) - (actions == low))
    max_tanh = 1 - np.finfo(np.float32).epsneg.item()
    latents = np.arctanh(np.clip(2 * (actions - low) / (high - low) - 1, -max_tanh, max_tanh)) if squashed else actions
    targets, center, scale = _standardize_columns(latents)

    def split_outputs(outputs: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = outputs.chunk(2, dim=1)
        return mean, log_std.clamp(*_LOG_STD_RANGE)

    def compute_loss(outputs: Tensor, steps: Tensor) -> Tensor:
        mean, log_std = split_outputs(outputs)
        z_scores, signs = (targets[steps] - mean) / log_std.exp(), bound_signs[steps]
        return torch.where(signs == 0, z_scores**2 / 2 + log_std, -torch.special.log_ndtr(-signs * z_scores)).mean()

    mean, log_std = split_outputs(_cross_fit(features, folds, torch.zeros(2 * actions.shape[1]), compute_loss))
    return Gaussian(center + scale * mean.numpy(), scale * log_std.exp().numpy(), low, high, squashed)


def _standardize_columns(values: np.ndarray) -> tuple[Tensor, np.ndarray, np.ndarray]:
    center, scale = values.mean(axis=0, dtype=np.float64), values.std(axis=0, dtype=np.float64)
    scale[scale == 0] = 1
    return torch.tensor((values - center) / scale, dtype=torch.float32), center, scale


def _cross_fit(features: np.ndarray, folds: np.ndarray, initial_output: Tensor, compute_loss: LossFunction) -> Tensor:
    inputs = _standardize_columns(features)[0]
    outputs = torch.empty(len(inputs), len(initial_output), dtype=torch.float64)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        for fold in np.unique(folds):
            held_out, training = (torch.tensor(np.flatnonzero(mask)) for mask in (folds == fold, folds != fold))
            network = _build_network(inputs.shape[1], initial_output)
            validation = held_out[torch.randperm(len(held_out))[:_MAX_VALIDATION_STEPS]]
            _train_network(network, inputs, compute_loss, training, validation)
            batches = held_out.split(_PREDICTION_BATCH_SIZE)
            outputs[held_out] = torch.cat([network(inputs[steps]) for steps in batches]).double()
    return outputs


def _build_network(input_size: int, initial_output: Tensor) -> nn.Module:
    """Its output starts as a constant, and early stopping leaves it so if the inputs predict nothing."""
    output_layer = nn.Linear(_LAYER_WIDTH, len(initial_output))
    output_layer.weight.zero_()
    output_layer.bias.copy_(initial_output)
    return nn.Sequential(
        nn.Linear(input_size, _LAYER_WIDTH), nn.SiLU(), nn.Linear(_LAYER_WIDTH, _LAYER_WIDTH), nn.SiLU(), output_layer
    )


def _train_network(
    network: nn.Module, inputs: Tensor, compute_loss: LossFunction, training: Tensor, validation: Tensor
) -> None:
    """Leave ``network`` at the moving average of its weights with the lowest loss on the ``validation`` steps."""
    average = AveragedModel(network, multi_avg_fn=get_ema_multi_avg_fn(_AVERAGING_DECAY))
    optimizer = torch.optim.Adam(network.parameters(), _LEARNING_RATE, fused=True)
    best_loss, best_index, best_weights = np.inf, 0, {}
    for index in range(_MAX_UPDATE_COUNT // _VALIDATION_INTERVAL):
        loss = float(compute_loss(average(inputs[validation]), validation))
        if loss < best_loss - _MIN_IMPROVEMENT:
            best_loss, best_index = loss, index
            best_weights = {name: weight.clone() for name, weight in average.module.state_dict().items()}
        elif index - best_index >= _MAX_STALLED_VALIDATIONS:
            break
        for steps in training[torch.randint(len(training), (_VALIDATION_INTERVAL, _BATCH_SIZE))]:
            optimizer.zero_grad()
            with torch.enable_grad():
                compute_loss(network(inputs[steps]), steps).backward()
            nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimizer.step()
            average.update_parameters(network)
    network.load_state_dict(best_weights)
