"""Five tasks in turn, each telling two handwritten digits apart, with and without maskedrl.

Needs scikit-learn, which ships the data. Takes a few seconds.
"""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

import maskedrl
from maskedrl.optim import MaskedAdam

TASKS = 5


def digit_pair(task: int) -> list[Tensor]:
    """Training and test images, then their labels, for the digits 2 * task and 2 * task + 1."""
    images, digits = load_digits(return_X_y=True)
    chosen = digits // 2 == task
    images = (images[chosen] / 16).astype("float32").reshape(-1, 1, 8, 8)
    return [torch.from_numpy(part) for part in train_test_split(images, digits[chosen] % 2, random_state=0)]


def learn_in_turn(protect: bool) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 16, 3),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(576, 64),
        nn.ReLU(),
        nn.Linear(64, 2),
    )
    if protect:
        maskedrl.convert(model, num_tasks=TASKS)
    optimizer = MaskedAdam(model.parameters(), lr=3e-3)
    tasks = [digit_pair(task) for task in range(TASKS)]

    def accuracy(task: int) -> float:
        _, images, _, labels = tasks[task]
        if protect:
            maskedrl.set_task(model, task)
        return (model.eval()(images).argmax(1) == labels).float().mean().item()

    for task, (images, _, labels, _) in enumerate(tasks):
        if protect:
            maskedrl.set_task(model, task)
        model.train()
        for batch in torch.randint(len(images), (200, 32)):
            optimizer.zero_grad()
            F.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        print(f"  after task {task}:", *(f"{accuracy(seen):5.0%}" for seen in range(task + 1)))


if __name__ == "__main__":
    print("Test accuracy on each task so far, stock model:")
    learn_in_turn(protect=False)
    print("The same model after maskedrl.convert:")
    learn_in_turn(protect=True)
