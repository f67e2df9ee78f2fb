"""Building OpenVINO models, with the checks that keep their answers exact."""
