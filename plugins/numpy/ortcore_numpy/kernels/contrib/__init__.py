"""ONNX Runtime's own operators: com.microsoft, and those it adds to the default domain."""
