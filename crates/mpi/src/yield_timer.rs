//! A timer that makes a thread yield its core while it busy-waits inside MPI.
//!
//! MPICH never gives up its core while it waits, and has no setting for that. When ranks outnumber
//! cores, each call would last until the scheduler has preempted every rank. So during a call, a
//! timer's signal makes the thread yield.

use std::{
    io, mem, ptr,
    sync::atomic::{AtomicBool, AtomicPtr, Ordering::SeqCst},
};

use anyhow::{Context, Result};
use nix::libc;

/// This signal is ignored by default, and no launcher forwards it.
const SIGNAL: libc::c_int = libc::SIGURG;
const TIME_SLICE_NANOSECONDS: libc::c_long = 30_000;

static TIMER: AtomicPtr<libc::c_void> = AtomicPtr::new(ptr::null_mut());
static IN_CALL: AtomicBool = AtomicBool::new(false);

/// A process may have only one of these, and it must stay on the thread that created it.
pub struct YieldTimer(std::marker::PhantomData<*const ()>);

fn set_timer(nanoseconds: libc::c_long) {
    // SAFETY: all zeros is a stopped timer's setting. `timer_settime` only reads it, checks the
    // timer's id, and is allowed in a signal handler.
    unsafe {
        let mut once: libc::itimerspec = mem::zeroed();
        once.it_value.tv_nsec = nanoseconds;
        libc::timer_settime(TIMER.load(SeqCst), 0, &once, ptr::null_mut());
    }
}

impl YieldTimer {
    pub fn new() -> Result<Self> {
        // The timer is set again only after the thread gets its core back. A periodic timer could
        // already have expired by then.
        let on_signal = || {
            if IN_CALL.load(SeqCst) {
                std::thread::yield_now();
                set_timer(TIME_SLICE_NANOSECONDS);
            }
        };
        let mut timer = ptr::null_mut();
        // SAFETY: the handler makes two system calls, and neither locks nor allocates. All zeros is
        // a valid `sigevent`, and `timer_create` is given two live pointers.
        let failed = unsafe {
            signal_hook::low_level::register(SIGNAL, on_signal)?;
            let mut event: libc::sigevent = mem::zeroed();
            event.sigev_notify = libc::SIGEV_THREAD_ID;
            event.sigev_signo = SIGNAL;
            event.sigev_notify_thread_id = libc::gettid();
            libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer) != 0
        };
        if failed {
            return Err(io::Error::last_os_error()).context("cannot make a timer");
        }
        TIMER.store(timer, SeqCst);
        Ok(Self(std::marker::PhantomData))
    }

    pub fn during<T>(&self, call: impl FnOnce() -> T) -> T {
        IN_CALL.store(true, SeqCst);
        set_timer(TIME_SLICE_NANOSECONDS);
        let result = call();
        IN_CALL.store(false, SeqCst);
        set_timer(0);
        result
    }
}
