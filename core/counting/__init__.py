"""From a pile's predictions to a finding: counts with intervals."""
