# ResNet-101 with the WILDCAT head on Pascal VOC 2007, at 448 pixels.
#   estimator-cls train --config examples/configs/voc_wildcat_resnet101.yaml --data VOCdevkit/VOC2007
data:
  resize_mode: stretch   # An object at the edge must not be cropped away.
  augment:
    zoom_out_probability: 0
model:
  network: resnet_v1_101
  image_size: 448
  head: wildcat
  wildcat: {maps: 8, k: 0.2, alpha: 0.7}
train:
  trainable: all
  batch_size: 16
  epochs: 20
  learning_rate: 0.01
  backbone_rate_factor: 0.1
  weight_decay: 0.0001
  optimizer: {name: momentum, momentum: 0.9}
  schedule: {name: fixed}
  ap_method: voc2007
  patience: 5
