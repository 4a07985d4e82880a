"""The part of Caffe's protobuf schema that jaxconv reads."""
