extends: ricnn
description: Paper 4. The same with an RGB histogram of 8 bins a channel.
features:
  maps: {kind: colour, bins: 8}  # read as eight 8 x 8 maps
