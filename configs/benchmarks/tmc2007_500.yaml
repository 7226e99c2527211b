# The widely shared 500-feature tmc2007. The DELA paper uses 981 features, so its figures do not apply.
extends: [tmc2007.yaml]
data: {name: tmc2007_500}
