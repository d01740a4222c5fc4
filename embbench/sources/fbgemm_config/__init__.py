"""FBGEMM's TBEDataConfig, as a WORKLOAD and as what `params --format fbgemm` writes."""
