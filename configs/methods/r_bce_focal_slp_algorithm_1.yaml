# R-BCE-Focal+SLP(V) as the paper's Algorithm 1 has it: cells below the threshold are made easier too.
# That can cost much mAP and F1, so the other SLP files follow the paper's equation 22, which eases none.
extends: [r_bce_focal_slp_v.yaml]
model:
  loss:
    perturbation: {relax: 1}
