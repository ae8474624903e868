//! The exceptions of the package, and the engine's errors as exceptions.

use fuselane::Error;
use fuselane_graph::Error as GraphError;
use pyo3::exceptions::{PyMemoryError, PyValueError, PyZeroDivisionError};
use pyo3::{PyErr, import_exception};

import_exception!(fuselane._errors, FuselaneError);
import_exception!(fuselane._errors, TraceError);
import_exception!(fuselane._errors, ShapeError);
import_exception!(fuselane._errors, DimensionError);
import_exception!(fuselane._errors, DTypeError);
import_exception!(fuselane._errors, DeviceError);
import_exception!(fuselane._errors, OutputError);
import_exception!(fuselane._errors, GradientError);
import_exception!(fuselane._errors, BoundsError);
import_exception!(fuselane._errors, OrderError);
import_exception!(fuselane._errors, Unfusable);

/// An expression that the engine does not compute is left to the caller's library; a wrong one is an error.
pub fn from_graph(error: GraphError) -> PyErr {
    let message = error.to_string();
    match error {
        GraphError::ReducedDimension { .. } | GraphError::RepeatedDimension(_) | GraphError::Empty(_) => {
            DimensionError::new_err(message)
        }
        GraphError::Combiner(_) => TraceError::new_err(message),
        GraphError::NothingToIndex => BoundsError::new_err(message),
        GraphError::Setting { .. } => PyValueError::new_err(message),
        GraphError::UpdateType { .. }
        | GraphError::IndexType(_)
        | GraphError::Type { .. }
        | GraphError::Bitcast { .. } => DTypeError::new_err(message),
        GraphError::ZeroDivisor(_) => PyZeroDivisionError::new_err(message),
        GraphError::Range { .. }
        | GraphError::Dimension { .. }
        | GraphError::Parameters { .. }
        | GraphError::Unsupported(_) => Unfusable::new_err(message),
        _ => ShapeError::new_err(message),
    }
}

pub fn from_engine(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::Expression(error) => from_graph(error),
        Error::Index(_) => BoundsError::new_err(message),
        Error::Order(_) => OrderError::new_err(message),
        Error::SharedElements => OutputError::new_err(message),
        Error::Cuda(_) | Error::Devices(..) | Error::Misaligned | Error::X86(_) => DeviceError::new_err(message),
        Error::OutOfMemory(_) => PyMemoryError::new_err(message),
        Error::UnknownBackend(_) => PyValueError::new_err(message),
        _ => FuselaneError::new_err(message),
    }
}
