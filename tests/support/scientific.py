"""Programs as people write them for NumPy. Nothing here knows of Tapewire."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import erf, expit, gammaln


def heat_equation(u):
    u = u.copy()
    for _ in range(10):
        u[1:-1, 1:-1] += 0.2 * (
            u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
        )
        u[0, :] = u[1, :]
        u[:, -1] = 0.0
    return u


def n_body(pos, vel, mass):
    for _ in range(3):
        d = pos[np.newaxis, :, :] - pos[:, np.newaxis, :]
        r2 = (d**2).sum(axis=-1)
        np.fill_diagonal(r2, np.inf)
        acc = (d * (mass**2 / (r2 + 0.1) ** 1.5)[..., None]).sum(axis=1)
        vel += 0.01 * acc
        pos += 0.01 * vel
    return 0.5 * np.sum(mass * np.einsum("ij,ij->i", vel, vel)), np.cross(pos, vel).sum(0)


def cholesky_by_loops(b):
    n = len(b)
    a = b @ b.T + n * np.eye(n)
    low = np.zeros((n, n))
    for i in range(n):
        for j in range(i + 1):
            s = a[i, j] - np.dot(low[i, :j], low[j, :j])
            low[i, j] = math.sqrt(s) if i == j else s / low[j, j]
    return low


def gaussian_elimination(a, b):
    n = b.size
    m = np.column_stack([a, b])
    for k in range(n):
        p = k + np.argmax(np.abs(m[k:, k]))
        m[[k, p]] = m[[p, k]]
        m[k + 1 :] -= np.outer(m[k + 1 :, k] / m[k, k], m[k])
    x = np.empty(n)
    for i in reversed(range(n)):
        x[i] = (m[i, -1] - m[i, i + 1 : n] @ x[i + 1 :]) / m[i, i]
    return x


def equalize_histogram(image):
    hist, edges = np.histogram(image.ravel(), bins=8, density=True)
    cdf = np.r_[0, np.cumsum(hist * np.diff(edges))]
    return np.interp(image.flatten(), edges, cdf).reshape(image.shape)


def burgers_by_fft(u):
    n = len(u)
    k = 2 * np.pi * np.fft.rfftfreq(n, d=1 / n)
    spectrum = np.fft.rfft(u)
    for _ in range(4):
        flux = np.fft.rfft(np.fft.irfft(spectrum, n) ** 2 / 2)
        flux[k > 2 / 3 * k.max()] = 0
        spectrum = (spectrum - 1e-3j * k * flux) * np.exp(-1e-4 * k**2)
    return np.fft.irfft(spectrum, n)


def principal_components(data):
    data = data - data.mean(axis=0)
    values, vectors = np.linalg.eigh(np.cov(data, rowvar=False))
    order = np.argsort(values)[::-1]
    top = vectors[:, order[:2]]
    return data @ top @ top.T, values[order] / values.sum()


def convolution_layer(image, kernels):
    count, kh, kw = kernels.shape
    padded = np.pad(image, 1, mode="reflect")
    out = np.zeros((count, *image.shape))
    for c in range(count):
        for i in range(image.shape[0]):
            for j in range(image.shape[1]):
                out[c, i, j] = np.sum(padded[i : i + kh, j : j + kw] * kernels[c])
    out[out < 0] = 0
    return out.reshape(count, 2, -1, 2, out.shape[2] // 2).max(axis=(2, 4))


def k_means(points):
    centres = points[:3].copy()
    for _ in range(4):
        labels = np.linalg.norm(points[:, None] - centres, axis=2).argmin(axis=1)
        sums = np.zeros((3, points.shape[1]))
        np.add.at(sums, labels, points)
        centres = sums / np.maximum(np.bincount(labels, minlength=3), 1)[:, None]
    return centres, labels


def kalman_filter(readings):
    f, h = np.array([[1, 0.1], [0, 1]]), np.array([[1.0, 0.0]])
    x, p, track = np.zeros(2), np.eye(2), []
    for z in readings:
        x, p = f @ x, f @ p @ f.T + np.diag([0.01, 0.02])
        gain = p @ h.T @ np.linalg.inv(h @ p @ h.T + 0.5)
        x = x + gain.dot(z - h.dot(x))
        p = (np.identity(2) - gain @ h) @ p
        track.append(x)
    return np.array(track)


def lorenz_by_runge_kutta(start, rho):
    def rates(state):
        x, y, z = state
        return np.array([10 * (y - x), x * (rho - z) - y, x * y - 8 / 3 * z])

    path, dt = np.empty((9, 3)), 0.01
    path[0] = start
    for i in range(8):
        k1 = rates(path[i])
        k2 = rates(path[i] + dt / 2 * k1)
        k3 = rates(path[i] + dt / 2 * k2)
        k4 = rates(path[i] + dt * k3)
        path[i + 1] = path[i] + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
    return path


def gaussian_process(x, y):
    def kernel(a, b):
        return np.exp(-0.5 * np.subtract.outer(a, b) ** 2)

    k = kernel(x, x)
    k[np.diag_indices_from(k)] += 0.3
    low = np.linalg.cholesky(k)
    alpha = np.linalg.solve(low.T, np.linalg.solve(low, y))
    evidence = -0.5 * y.dot(alpha) - np.log(np.diag(low)).sum() - len(x) / 2 * np.log(2 * np.pi)
    return kernel(np.linspace(-2, 2, 7), x) @ alpha, evidence


def game_of_life(seed):
    board = (seed > 0).astype(np.uint8)
    for _ in range(3):
        shifts = [(i, j) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j]
        neighbours = sum(np.roll(board, shift, axis=(0, 1)) for shift in shifts)
        board = ((neighbours == 3) | (board.astype(bool) & (neighbours == 2))).astype(np.uint8)
    return board, np.count_nonzero(board)


def mandelbrot(centre):
    re, im = np.meshgrid(np.linspace(-2, 1, 9), np.linspace(-1, 1, 7))
    c = re + 1j * im + 0.1 * (centre[0] + 1j * centre[1])
    z, escape = np.zeros_like(c), np.full(c.shape, -1)
    for i in range(8):
        z = np.where(escape < 0, z**2 + c, z)
        escape[(np.abs(z) > 2) & (escape < 0)] = i
    return escape


def viterbi(transitions, emissions):
    steps, states = emissions.shape
    score, back = np.zeros((steps, states)), np.zeros((steps, states), dtype=int)
    score[0] = emissions[0]
    for t in range(1, steps):
        candidates = score[t - 1][:, None] + transitions
        back[t] = candidates.argmax(axis=0)
        score[t] = candidates.max(axis=0) + emissions[t]
    path = np.zeros(steps, dtype=int)
    path[-1] = np.argmax(score[-1])
    for t in range(steps - 2, -1, -1):
        path[t] = back[t + 1, path[t + 1]]
    return path, np.logaddexp.reduce(score[-1])


def price_statistics(steps):
    prices = 100 * np.cumprod(1 + 0.05 * steps)
    returns = np.diff(np.log(prices))
    drawdown = 1 - prices / np.maximum.accumulate(prices)
    return {
        "smooth": np.convolve(prices / 100, np.ones(3) / 3, mode="valid"),
        "volatility": sliding_window_view(returns, 4).std(axis=-1, ddof=1),
        "risk": -np.percentile(returns, 5),
        "drawdown": drawdown.max(),
        "trend": np.polyfit(np.arange(len(prices)), prices / 100, 1)[0],
        "memory": np.corrcoef(returns[1:], returns[:-1])[0, 1],
    }


def logistic_regression(features, target):
    design = np.c_[np.ones(len(features)), features]
    labels, beta = (target > 0).astype(float), np.zeros(design.shape[1])
    for _ in range(3):
        p = expit(design @ beta)
        hessian = design.T @ np.diag(p * (1 - p)) @ design + np.eye(len(beta))
        beta -= np.linalg.solve(hessian, design.T @ (p - labels) + beta)
    return beta, np.mean(0.5 * (1 + erf(beta / math.sqrt(2)))) + gammaln(1 + beta @ beta)


def schrodinger_by_split_steps(potential):
    n = potential.shape[0]
    x = np.linspace(-4, 4, n, endpoint=False)
    k = 2 * np.pi * np.fft.fftfreq(n, x[1] - x[0])
    psi = np.exp(-(x**2) + 1j * x)
    psi /= np.linalg.norm(psi)
    for _ in range(4):
        psi *= np.exp(-0.05j * potential)
        psi = np.fft.ifft(np.exp(-0.05j * k**2) * np.fft.fft(psi))
    current = (psi.conj() * np.gradient(psi, x)).imag
    return np.abs(psi) ** 2, np.trapezoid(current, x), np.vdot(psi, potential * psi).real


def finite_elements(stiffness):
    n = len(stiffness) + 1
    k, load = np.zeros((n, n)), np.zeros(n)
    for e, value in enumerate(np.exp(stiffness)):
        nodes = [e, e + 1]
        k[np.ix_(nodes, nodes)] += value * np.array([[1, -1], [-1, 1]])
        load[nodes] += 0.5 / n
    free = np.setdiff1d(np.arange(n), [0])
    u = np.zeros(n)
    u[free] = np.linalg.solve(k[free][:, free], load[free])
    return u


def clean_readings(table):
    table = np.array(table)
    table[np.abs(table) > 1.5] = np.nan
    spread = np.nanstd(table, axis=0)
    filled = np.where(np.isnan(table), np.nanmedian(table, axis=0), table)
    scores = (filled - np.nanmean(table, axis=0)) / spread
    grades = np.digitize(scores, [-1, 0, 1])
    return np.clip(scores, -1.2, 1.2), np.take_along_axis(grades, np.argsort(-scores, 0), 0)[0]


def time_warping(a, b):
    cost = np.full((len(a) + 1, len(b) + 1), np.inf)
    cost[0, 0] = 0
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            best = np.min([cost[i - 1, j], cost[i, j - 1], cost[i - 1, j - 1]])
            cost[i, j] = abs(a[i - 1] - b[j - 1]) + best
    return cost[-1, -1]


def align_point_clouds(moving, fixed):
    moving, fixed = moving - moving.mean(0), fixed - np.average(fixed, axis=0)
    u, s, vt = np.linalg.svd(moving.T.dot(fixed))
    flip = np.eye(3)
    flip[2, 2] = np.sign(np.linalg.det(u @ vt))
    rotation = u @ flip @ vt
    return rotation, np.sqrt(np.mean((moving @ rotation - fixed) ** 2)), np.trace(np.diag(s) @ flip)


SHAPES = {
    heat_equation: [(6, 7)],
    n_body: [(5, 3), (5, 3), (5,)],
    cholesky_by_loops: [(4, 4)],
    gaussian_elimination: [(4, 4), (4,)],
    equalize_histogram: [(6, 5)],
    burgers_by_fft: [(16,)],
    principal_components: [(12, 4)],
    convolution_layer: [(4, 4), (2, 3, 3)],
    k_means: [(20, 2)],
    kalman_filter: [(6,)],
    lorenz_by_runge_kutta: [(3,), ()],
    gaussian_process: [(6,), (6,)],
    game_of_life: [(8, 8)],
    mandelbrot: [(2,)],
    viterbi: [(3, 3), (6, 3)],
    price_statistics: [(15,)],
    logistic_regression: [(12, 3), (12,)],
    schrodinger_by_split_steps: [(16,)],
    finite_elements: [(5,)],
    clean_readings: [(9, 3)],
    time_warping: [(4,), (5,)],
    align_point_clouds: [(7, 3), (7, 3)],
}
"""Each program, and the shapes of its arguments."""
