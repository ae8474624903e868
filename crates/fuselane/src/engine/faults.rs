//! Turns what kernels have recorded of bad indices into errors.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use fuselane_cuda::{Device, MAILBOX_BYTES};
use fuselane_graph::Fault;
use fuselane_lower::FaultRecord;

use crate::{Error, Result};

const _: () = assert!(size_of::<FaultRecord>() <= MAILBOX_BYTES);

/// Set once a GPU has been given a record.
static IS_WATCHING: AtomicBool = AtomicBool::new(false);

pub fn outcome(record: &FaultRecord) -> Result<()> {
    match (record.flag != 0).then(|| record.fault()).flatten() {
        None => Ok(()),
        Some((Fault::Unsorted | Fault::Decreasing | Fault::Uncovered, message)) => Err(Error::Order(message)),
        Some((_, message)) => Err(Error::Index(message)),
    }
}

/// The address of a GPU's record.
pub fn record_of(ordinal: u16) -> Result<usize> {
    IS_WATCHING.store(true, Relaxed);
    Ok(Device::get(ordinal.into())?.mailbox())
}

/// Fails once for the faults that GPU kernels have recorded so far.
#[inline]
pub fn raise_gpu_faults() -> Result<()> {
    if IS_WATCHING.load(Relaxed) { Device::opened().try_for_each(raise) } else { Ok(()) }
}

fn raise(device: &Device) -> Result<()> {
    let record = device.mailbox() as *mut FaultRecord;
    // SAFETY: the mailbox lives as long as the process and has room for a record, of which any bytes are valid.
    unsafe {
        if (&raw const (*record).flag).read_volatile() == 0 {
            return Ok(());
        }
        // The kernel may still be writing, and would report its fault a second time.
        device.synchronize()?;
        let found = record.read_volatile();
        record.write_volatile(FaultRecord::CLEAR);
        outcome(&found)
    }
}
