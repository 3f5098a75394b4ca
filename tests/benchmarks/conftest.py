import sys

from workbench.pack import ROOT

sys.path.append(str(ROOT / "benchmarks"))  # its modules import each other as scripts do
