"""Stands in for `get_regression_trainer`, a helper of transformers' own tests, which no release ships."""

import torch
import transformers


class Line(transformers.PreTrainedModel):
    config_class = transformers.PretrainedConfig

    def __init__(self, slope, offset):
        super().__init__(transformers.PretrainedConfig())
        self.a, self.b = (torch.nn.Parameter(torch.tensor(float(value))) for value in (slope, offset))
        self.post_init()

    def forward(self, input_x, labels):
        guess = self.a * input_x + self.b
        return (guess - labels).square().mean(), guess


def get_regression_trainer(a=0, b=0, compute_metrics=None, **settings):
    rows = [{"input_x": x, "labels": 2 * x + 3} for x in torch.linspace(-1, 1, 64)]
    args = transformers.TrainingArguments(**settings)
    return transformers.Trainer(Line(a, b), args, None, rows, rows, compute_metrics=compute_metrics)
