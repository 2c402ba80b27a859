"""The benchmarks of `mar-gym speed`, which time each public interface and its baseline."""
