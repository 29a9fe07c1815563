"""Plot the variance of a mean of correlated members, and the accuracy of a majority vote."""

import matplotlib.pyplot as plt

import jaxstat as js

for rho in (0.0, 0.5):
    print(f"30 members at ρ = {rho}: variance {js.theory.variance_of_mean(0.2, rho, 30):.4f}")
print(f"Vote of 101 members with accuracy 0.6: {js.theory.vote_accuracy(0.6, 101):.3f}")

_, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
js.plot.variance_of_mean(0.2, ax=left)
js.plot.vote_accuracy(2, ax=right)
plt.savefig("votes.png")
