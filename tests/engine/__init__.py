"""Tests of dispatch and scheduling."""
