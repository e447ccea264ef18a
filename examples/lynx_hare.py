"""Fit the Lotka-Volterra equations to lynx and hare counts, through an adaptive-step solver.

The solver is one `tw.while_loop`, whose trip count depends on the parameters being fitted.

The data is the Hudson's Bay Company's pelts for 1900 to 1920, in thousands, as tabulated in
P. Howard's course notes "Modeling Basics" (Texas A&M University).

    python examples/lynx_hare.py [PLOT.png]
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import minimize

import tapewire as tw

# fmt: off
HARES = [30.0, 47.2, 70.2, 77.4, 36.3, 20.6, 18.1, 21.4, 22.0, 25.4, 27.1,
         40.3, 57.0, 76.6, 52.3, 19.5, 11.2, 7.6, 14.6, 16.2, 24.7]
LYNX = [4.0, 6.1, 9.8, 35.2, 59.4, 41.7, 19.0, 13.0, 8.3, 9.1, 7.4,
        8.0, 12.3, 19.5, 45.7, 51.1, 29.7, 15.8, 9.7, 10.1, 8.6]
# fmt: on
COUNTS, YEARS = np.array([HARES, LYNX]).T, np.arange(21.0)
GUESS = np.log([0.5, 0.025, 0.8, 0.025, 30, 4])  # the four rates, then the populations in 1900
TOLERANCE = 1e-7


def slope(u, rates):
    hares, lynx = u
    birth, predation, death, feeding = rates
    return np.stack([(birth - predation * lynx) * hares, (feeding * hares - death) * lynx])


def solve(logs, times):
    """The populations at `times`, by Bogacki-Shampine steps that never pass the next of them."""
    rates, start = np.exp(logs[:4]), np.exp(logs[4:])

    def step(state):
        i, t, u, h, path = state
        arrives = t + h >= times[i]
        dt = np.where(arrives, times[i] - t, h)
        k1 = slope(u, rates)
        k2 = slope(u + dt / 2 * k1, rates)
        k3 = slope(u + dt * 3 / 4 * k2, rates)
        new = u + dt * (2 * k1 + 3 * k2 + 4 * k3) / 9
        gap = dt * (-5 * k1 + 6 * k2 + 8 * k3 - 9 * slope(new, rates)) / 72
        error = tw.stop_gradient(np.max(abs(gap) / (1 + abs(u)))) / TOLERANCE
        accepted = error <= 1
        path[i] = new
        h = np.where(accepted & arrives, h, dt * np.clip(0.9 * error ** (-1 / 3), 0.2, 5))
        return i + (accepted & arrives), t + accepted * dt, np.where(accepted, new, u), h, path

    path = np.broadcast_to(start, (len(times), 2))
    init = 1, 0.0, start, 0.1, path
    return tw.while_loop(lambda state: state[0] < len(times), step, init, max_iterations=10**6)[-1]


def misfit(logs, times, counts):
    return np.mean(np.log(solve(logs, times) / counts) ** 2)


def fit():
    objective = tw.function(tw.value_and_grad(misfit))
    bounds = [(x - 1.5, x + 1.5) for x in GUESS]
    return minimize(lambda x: tw.numpy(objective(x, YEARS, COUNTS)), GUESS, jac=True, bounds=bounds)


def plot(logs, file):
    times = np.linspace(0, 20, 201)
    curves = tw.function(solve)(logs, times).numpy()
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for name, curve, counts in zip(("Hares", "Lynx"), curves.T, COUNTS.T, strict=True):
        (line,) = axes.plot(1900 + times, curve, label=f"{name}, fitted")
        axes.plot(1900 + YEARS, counts, "o", color=line.get_color(), label=f"{name}, counted")
    axes.set(xlabel="Year", ylabel="Pelts (thousands)", xticks=range(1900, 1921, 5))
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(file)


def main(file="lynx_hare.png"):
    result = fit()
    names = "hare births", "predation", "lynx deaths", "feeding", "hares in 1900", "lynx in 1900"
    for name, value in zip(names, np.exp(result.x), strict=True):
        print(f"{name:>14}: {value:.4g}")
    plot(result.x, file)
    print(f"RMS log error {result.fun**0.5:.3f} after {result.nfev} gradients; see {file}")


if __name__ == "__main__":
    main(*sys.argv[1:])
