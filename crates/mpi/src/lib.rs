//! The MPI implementation of the runtime's [`Transport`].
//!
//! This is the only crate that calls MPI, and only a rank's main thread calls it. It also keeps MPI
//! from spinning on a core that another rank needs, when a host has more ranks than cores.

mod half_sum;
mod start_up;
mod yield_timer;

use std::{
    cell::OnceCell,
    env,
    ffi::{CStr, c_int},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use mpi::{
    Threading,
    datatype::Equivalence,
    environment::Universe,
    ffi,
    raw::AsRaw,
    topology::SimpleCommunicator,
    traits::{Communicator, CommunicatorCollectives},
};
use tpgate_base::{
    ids::Rank,
    launch::{LauncherEnv, MpiFlavor, launched},
};
use tpgate_numerics::{Values, precision::Precision};
use tpgate_runtime::{
    TransportLibrary,
    comm::{Counts, Header, ProcessGroup, Transport},
};

use self::yield_timer::YieldTimer;

/// The library's name and version. This does not start MPI.
pub fn library() -> String {
    let text = mpi::environment::library_version().unwrap_or_default();
    let name = text.split([',', '\n', '\0']).next().unwrap_or_default();
    name.split_whitespace().collect::<Vec<_>>().join(" ")
}

pub fn flavor() -> MpiFlavor {
    if library().contains("Open MPI") { MpiFlavor::OpenMpi } else { MpiFlavor::Mpich }
}

pub const LIBRARY: TransportLibrary = TransportLibrary { prepare, start };

fn start() -> Result<Box<dyn Transport>> {
    // MPICH's ranks sleep while they wait for each other, so nothing tells them from a stuck one.
    let mpi =
        if flavor() == MpiFlavor::OpenMpi { start_up::watch(Mpi::start) } else { Mpi::start() };
    Ok(Box::new(mpi?))
}

/// Makes Open MPI yield its core while it waits. By default it only does so when its own launcher
/// knows that ranks outnumber cores, which is not the case under Slurm or in a container.
///
/// # Safety
/// No other thread may be running, since it could be reading the environment.
unsafe fn prepare() {
    const YIELD: &str = "OMPI_MCA_mpi_yield_when_idle";
    if env::var_os(YIELD).is_none() {
        // SAFETY: the caller guarantees that no other thread is running.
        unsafe { env::set_var(YIELD, "1") };
    }
}

struct Mpi {
    yield_timer: OnceCell<YieldTimer>,
    // Fields drop in this order, and the universe must go last.
    bookkeeping: SimpleCommunicator,
    model: SimpleCommunicator,
    _universe: Universe,
}

impl Mpi {
    fn start() -> Result<Self> {
        let (universe, _) =
            mpi::initialize_with_threading(Threading::Funneled).context("MPI cannot be started")?;
        let model = universe.world();
        let bookkeeping = model.duplicate();
        // SAFETY: MPI is initialised and both handles are its own. The crate has no safe way to
        // ask for errors to be returned, and by default they abort the job without a verdict.
        unsafe { ffi::MPI_Comm_set_errhandler(model.as_raw(), ffi::RSMPI_ERRORS_RETURN) };
        let mpi = Self { yield_timer: OnceCell::new(), bookkeeping, model, _universe: universe };
        if let Some(LauncherEnv { world, variable, .. }) = launched() {
            ensure!(
                world == mpi.world(),
                "the launcher started {world} ranks ({variable}) but MPI sees {}; this tpgate is \
                 built against {}, so start it with that MPI's launcher",
                mpi.world(),
                library()
            );
        }
        Ok(mpi)
    }

    fn blocking<T>(&self, call: impl FnOnce() -> T) -> T {
        match self.yield_timer.get() {
            Some(yield_timer) => yield_timer.during(call),
            None => call(),
        }
    }

    fn communicator(&self, group: ProcessGroup) -> ffi::MPI_Comm {
        if group == ProcessGroup::Model { self.model.as_raw() } else { self.bookkeeping.as_raw() }
    }

    fn all_reduce<T: Equivalence + Default + Clone>(
        &self,
        group: ProcessGroup,
        own: &[T],
        op: ffi::MPI_Op,
    ) -> Result<Vec<T>> {
        let count =
            c_int::try_from(own.len()).context("too much for one all-reduce; lower --chunk")?;
        let (mut sum, datatype) = (vec![T::default(); own.len()], T::equivalent_datatype());
        // SAFETY: both buffers hold `count` elements of `datatype`, which `op` is for. The crate's
        // own wrapper discards the return code, which we need.
        let code = self.blocking(|| unsafe {
            let (from, to) = (own.as_ptr().cast(), sum.as_mut_ptr().cast());
            ffi::MPI_Allreduce(from, to, count, datatype.as_raw(), op, self.communicator(group))
        });
        check("MPI_Allreduce", code).map(|()| sum)
    }

    fn all_to_all_v<T: Equivalence + Default + Clone>(
        &self,
        group: ProcessGroup,
        own: &[T],
        counts: &Counts,
    ) -> Result<Vec<T>> {
        let ([send, from], [receive, to]) =
            (counts_and_offsets(&counts.send)?, counts_and_offsets(&counts.receive)?);
        let world = self.world();
        ensure!(send.len() == world && receive.len() == world && from[world] as usize == own.len());
        // MPICH takes two equal pointers for one buffer, and empty vectors would have them.
        let mut received = Vec::with_capacity(to[world].max(1) as usize);
        received.resize(to[world] as usize, T::default());
        // No bytes have the address 1, which is Open MPI's MPI_IN_PLACE.
        let unsent = [T::default()];
        let own = if own.is_empty() { &unsent[..] } else { own };
        let datatype = T::equivalent_datatype().as_raw();
        // SAFETY: there is a count and an offset for each rank, and the buffers have the sizes that
        // those add up to.
        let code = self.blocking(|| unsafe {
            ffi::MPI_Alltoallv(
                own.as_ptr().cast(),
                send.as_ptr(),
                from.as_ptr(),
                datatype,
                received.as_mut_ptr().cast(),
                receive.as_ptr(),
                to.as_ptr(),
                datatype,
                self.communicator(group),
            )
        });
        check("MPI_Alltoallv", code).map(|()| received)
    }
}

fn check(call: &str, code: c_int) -> Result<()> {
    if code == 0 {
        return Ok(());
    }
    let (mut text, mut length) = ([0u8; 1024], 0);
    // SAFETY: the buffer is larger than MPI_MAX_ERROR_STRING in Open MPI and in MPICH.
    unsafe { ffi::MPI_Error_string(code, text.as_mut_ptr().cast(), &mut length) };
    bail!("{call} failed: {}", CStr::from_bytes_until_nul(&text)?.to_string_lossy())
}

/// The offsets end with the total.
fn counts_and_offsets(counts: &[usize]) -> Result<[Vec<c_int>; 2]> {
    let total = counts.iter().sum::<usize>();
    ensure!(c_int::try_from(total).is_ok(), "too much for one all-to-all; lower --chunk");
    let counts: Vec<c_int> = counts.iter().map(|&count| count as c_int).collect();
    let mut offsets = vec![0];
    counts.iter().for_each(|count| offsets.push(offsets[offsets.len() - 1] + count));
    Ok([counts, offsets])
}

impl Transport for Mpi {
    fn library(&self) -> String {
        library()
    }

    fn rank(&self) -> Rank {
        Rank(self.model.rank() as usize)
    }

    fn world(&self) -> usize {
        self.model.size() as usize
    }

    /// Polls and then sleeps, because MPI's own waiting spins on a core that a late rank may need.
    fn all_gather_headers(&self, own: &Header) -> Result<Vec<Header>> {
        let mut all = vec![[0; _]; self.world()];
        mpi::request::scope(|scope| {
            let began = Instant::now();
            let mut request =
                self.bookkeeping.immediate_all_gather_into(scope, &own[..], all.as_flattened_mut());
            while let Err(pending) = request.test() {
                request = pending;
                match began.elapsed() {
                    waited if waited < Duration::from_micros(500) => thread::yield_now(),
                    waited => thread::sleep((waited / 32).min(Duration::from_millis(2))),
                }
            }
        });
        Ok(all)
    }

    fn all_to_all(&self, payloads: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        let send: Vec<usize> = payloads.iter().map(Vec::len).collect();
        let mut receive = vec![0; self.world()];
        self.blocking(|| self.bookkeeping.all_to_all_into(&send[..], &mut receive[..]));
        let counts = Counts { send, receive };
        let received = self.all_to_all_v(ProcessGroup::Bookkeeping, &payloads.concat(), &counts)?;
        let mut rest = &received[..];
        let take = |&count: &usize| Some(rest.split_off(..count)?.to_vec());
        Ok(counts.receive.iter().filter_map(take).collect())
    }

    fn sum(&self, group: ProcessGroup, own: &Values, precision: Precision) -> Result<Values> {
        // SAFETY: it is a constant of the library.
        let plus = unsafe { ffi::RSMPI_SUM };
        Ok(match (own, precision) {
            (Values::Fixed(own), _) => Values::Fixed(self.all_reduce(group, own, plus)?),
            (Values::Real(own), Precision::Fp32) => {
                Values::Real(self.all_reduce(group, own, plus)?)
            }
            (Values::Real(own), _) => {
                let all_reduce = |terms: &[u16], op| self.all_reduce(group, terms, op);
                Values::Real(half_sum::sum(own, precision, all_reduce)?)
            }
        })
    }

    fn exchange(&self, group: ProcessGroup, own: &Values, counts: &Counts) -> Result<Values> {
        Ok(match own {
            Values::Real(own) => Values::Real(self.all_to_all_v(group, own, counts)?),
            Values::Fixed(own) => Values::Fixed(self.all_to_all_v(group, own, counts)?),
        })
    }

    fn set_oversubscribed(&self) {
        // Open MPI yields by itself; see `prepare`.
        if flavor() == MpiFlavor::Mpich {
            match YieldTimer::new() {
                Ok(yield_timer) => drop(self.yield_timer.set(yield_timer)),
                Err(error) => {
                    tracing::warn!("{error:#}; MPI will busy-wait without yielding its core")
                }
            }
        }
    }
}
