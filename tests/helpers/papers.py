"""LaTeX sources for the tests of `grpo data build`."""

RATES_SECTION = r"""
\section{Rates}
From \eqref{eq:y}, with powers $p_k$ and gains $g_k$,
\begin{align}
\gamma_k &= \frac{p_k |g_k|^2}{\sum_{j=1}^{K} p_j |f_j|^2 + \noise}, \quad \forall k, \\
R &= B \log_2 \left( 1 + \gamma_k \right) \nonumber \\
  &\quad - c_0.
\end{align}
We set \[ K = 4, k = a b \] and recall that the load is $a b + c$, so $$ L = a b + c. $$
"""
