"""What server and clients both speak: messages, masking, and the in-process grid."""
