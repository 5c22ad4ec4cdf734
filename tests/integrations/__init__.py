"""Tests rowsparse inside other people's trainers, each against its dense twin."""
