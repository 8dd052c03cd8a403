"""The ground state of a transverse-field Ising chain, with its energy and magnetisation logged."""

import netket as nk

from monitor_client.integrations.netket import Logger

SPINS = 8

hilbert = nk.hilbert.Spin(1 / 2, SPINS)
hamiltonian = nk.operator.IsingJax(hilbert, nk.graph.Chain(SPINS), h=1.0)
magnetisation = sum(nk.operator.spin.sigmax(hilbert, i) for i in range(SPINS)) / SPINS
sampler = nk.sampler.MetropolisLocal(hilbert, n_chains=16)
state = nk.vqs.MCState(sampler, nk.models.RBM(), n_samples=512, seed=0, sampler_seed=1)
driver = nk.driver.VMC(hamiltonian, nk.optimizer.Adam(0.02), variational_state=state)
driver.run(200, out=Logger(), obs={"magnetisation": magnetisation})
print("energy:", float(driver.energy.mean.real))
