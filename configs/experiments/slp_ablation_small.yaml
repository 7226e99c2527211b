# slp_ablation.yaml for a CPU: on Reuters, with the features of a frozen MiniLM.
extends: slp_ablation.yaml
datasets:
  Reuters: configs/cpu/reuters_frozen.yaml
seeds: 3
