"""Tests of fusion, differentiation and row updates."""
