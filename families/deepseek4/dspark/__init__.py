"""DSpark: a few of the model's own blocks, which draft a chain from the target's residuals."""

from lanewise.families.deepseek4.dspark.loader import load_dspark

__all__ = ["load_dspark"]
