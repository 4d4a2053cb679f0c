# The paper's Table 6: more layers in the feature map. Run it like table4.yaml.
extends: table4.yaml
name: Table 6
algorithms:
  MC-Dropout: null
  PlugTS-P: null
  PlugTS-P, one number: null
  PlugTS-G-2: replay/plugts-g2.yaml
  PlugTS-G-3: replay/plugts-g3.yaml
