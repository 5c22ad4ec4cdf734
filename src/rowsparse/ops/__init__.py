"""The operators, a file to a family. Storage rule, kernel and gradient stand together."""
