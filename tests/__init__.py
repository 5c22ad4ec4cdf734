"""The tests of rowsparse, in folders that mirror the package's."""
