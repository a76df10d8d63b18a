//! Faults that kill, stop, hang or slow down a rank's process as it enters a site.

use std::{ops::Range, thread, time::Duration};

use anyhow::Result;
use signal_hook::{consts, low_level};
use tpgate_base::ids::{Site, TokenId};
use tpgate_kernels::Tensor;
use tpgate_manifest::fault::Kind;
use tpgate_model::{Exchange, Observer};
use tpgate_numerics::routing::Route;

use super::Faulty;

impl Observer for Faulty<'_, &mut dyn Observer> {
    fn on_tokens(&mut self, tokens: &[TokenId]) {
        self.0.on_tokens(tokens);
    }

    fn before_site(&mut self, site: Site, step: Range<usize>) {
        let injector = self.1;
        injector.enter(site, step.clone());
        self.0.before_site(site, step);
        match injector.active_fault() {
            Some(Kind::Kill) => drop(low_level::raise(consts::SIGKILL)),
            Some(Kind::Stop) => drop(low_level::raise(consts::SIGSTOP)),
            Some(Kind::Hang) => loop {
                thread::park();
            },
            Some(Kind::Slow) => {
                thread::sleep(Duration::from_secs_f64(injector.magnitude(0.2).clamp(0.0, 1e6)))
            }
            _ => return,
        }
        injector.mark_fired();
    }

    fn on_experts(
        &mut self,
        site: Site,
        routes: &[Route],
        exchange: Option<Exchange>,
    ) -> Result<()> {
        self.0.on_experts(site, routes, exchange)
    }

    fn after_all_reduce(&mut self, site: Site, partial: Tensor, sum: &Tensor) -> Result<()> {
        self.0.after_all_reduce(site, partial, sum)
    }
}
