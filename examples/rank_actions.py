"""An agent that ranks its actions with a language model, and learns the value of each state.

    python examples/rank_actions.py [MODEL]

It walks along a row of rooms in search of food. The policy is the model's own preference among
the actions. A value head reads the hidden state at the last token of each prompt, and is fitted
to the returns that the episodes gave.
"""

import argparse

import torch

from logitpack.integrations.lamorel import BaseModuleFunction, Caller

ROOMS = ["bedroom", "bathroom", "hall", "kitchen"]
GOAL = len(ROOMS) - 1
DISCOUNT = 0.8


def exits(room: int) -> list[int]:
    return [other for other in (room - 1, room + 1) if 0 <= other <= GOAL]


def prompt(room: int) -> str:
    return f"I am hungry. I am in the {ROOMS[room]}, so I"


def action(destination: int) -> str:
    return f" walk to the {ROOMS[destination]}."


class ValueHead(BaseModuleFunction):
    def initialize(self) -> None:
        self.linear = torch.nn.Linear(self.llm_config.hidden_size, 1)

    def forward(self, forward_outputs, minibatch, tokenized_contexts, features=False):
        # With pre-encoded inputs, column 0 is the last token of the context.
        state = torch.nn.functional.normalize(forward_outputs["hidden_states"][-1][:, 0])
        return state if features else self.linear(state)[:, 0]


def play(caller: Caller, episodes: int, max_steps: int) -> list[list[int]]:
    """The rooms that each episode visits. All step together, so that they share packs."""
    paths = [[episode % GOAL] for episode in range(episodes)]
    for _ in range(max_steps):
        live = [path for path in paths if path[-1] != GOAL]
        rooms = [path[-1] for path in live]
        actions = [[action(other) for other in exits(room)] for room in rooms]
        for path, scores in zip(live, caller.score(list(map(prompt, rooms)), actions), strict=True):
            path.append(exits(path[-1])[torch.multinomial(scores.softmax(0), 1)])
    return paths


def fit(caller: Caller, head: ValueHead, paths: list[list[int]]) -> tuple[float, float]:
    """Fit the head, which needs no gradient through the model. Gives its error before and after."""
    prompts, returns = [], []
    for path in paths:
        for step, room in enumerate(path[:-1]):
            prompts.append(prompt(room))
            returns.append((path[-1] == GOAL) * DISCOUNT ** (len(path) - 2 - step))
    results = caller.custom_module_fns(["value"], prompts, features=True)
    states, targets = torch.cat([result["value"] for result in results]), torch.tensor(returns)

    optimizer, losses = torch.optim.Adam(head.parameters(), lr=0.02), []
    for _ in range(300):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(head.linear(states)[:, 0], targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses[0], losses[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M")
    llm_args = {
        "model_type": "causal",
        "model_path": parser.parse_args().model,
        "pre_encode_inputs": True,
    }
    head = ValueHead()
    caller = Caller({"llm_args": llm_args}, custom_module_functions={"value": head})
    torch.manual_seed(0)

    paths = play(caller, episodes=24, max_steps=8)
    print(f"{sum(path[-1] == GOAL for path in paths)} of {len(paths)} episodes found the kitchen")
    print("squared error of the value head: {:.3f} -> {:.3f}".format(*fit(caller, head, paths)))
    for room in range(GOAL):
        actions = [action(other) for other in exits(room)]
        [result] = caller.score([prompt(room)], [actions], ["value"])
        print(f"{ROOMS[room]}: value {result['value'][0]:.2f}")
        chances = result["__score"].softmax(0).tolist()
        for chance, text in sorted(zip(chances, actions, strict=True), reverse=True):
            print(f"  {chance:4.0%}{text}")
    caller.close()


if __name__ == "__main__":
    main()
