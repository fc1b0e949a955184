"""Prediction tasks with a hidden state that changes: switching coins, context trees and HMMs."""
