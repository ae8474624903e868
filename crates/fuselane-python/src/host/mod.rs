//! The array libraries that users bring: reading their arrays, and allocating through them.
//!
//! Each has an adapter module in `fuselane._libraries`. The reads and allocations of a warm call bypass it.

mod numpy;
mod threads;
mod torch;

use std::fmt;

use fuselane::engine::{Stream, overlaps};
use fuselane::{Backend, DType};
use fuselane_graph::{Layout, Shape, Strides};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBool, PyDict, PyTuple, PyType};
use pyo3::{ffi, intern};

pub use numpy::Guard as NumPyGuard;
pub use threads::Threads;

use crate::errors::DeviceError;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    NumPy,
    Torch,
    CuPy,
}

impl Kind {
    const ALL: [Self; 3] = [Self::NumPy, Self::Torch, Self::CuPy];

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.name() == name)
    }

    pub fn name(self) -> &'static str {
        ["numpy", "torch", "cupy"][self as usize]
    }
}

/// Whose array it is, and in which memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Place {
    pub kind: Kind,
    pub gpu: Option<u16>,
}

impl Place {
    #[inline]
    pub fn backend(self) -> PyResult<Backend> {
        self.gpu.map_or_else(crate::settings::host_backend, |gpu| Ok(Backend::Cuda(gpu)))
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.gpu {
            Some(gpu) => write!(f, "cuda:{gpu}"),
            None => f.write_str("cpu"),
        }
    }
}

/// What a reader finds, beside the size and stride of each dimension.
#[derive(Clone, Copy)]
pub struct Header {
    pub place: Place,
    pub address: usize,
    pub dtype: DType,
    pub requires_grad: bool,
    pub is_read_only: bool,
}

impl Header {
    pub fn with(self, shape: Shape, strides: Strides) -> Memory {
        let Self { place, address, dtype, requires_grad, is_read_only } = self;
        Memory { place, address, layout: Layout { dtype, shape, strides }, requires_grad, is_read_only }
    }
}

/// A caller's array that kernels can use as it is.
#[derive(Clone, Debug, PartialEq)]
pub struct Memory {
    pub place: Place,
    pub address: usize,
    pub layout: Layout,
    pub requires_grad: bool,
    pub is_read_only: bool,
}

impl Memory {
    pub fn overlaps(&self, other: &Self) -> bool {
        self.place.gpu == other.place.gpu
            && overlaps((self.address, &self.layout.span()), (other.address, &other.layout.span()))
    }
}

enum Reader {
    NumPy,
    Torch(torch::Exchange),
    /// The adapter's `describe`.
    Adapter,
}

pub struct Library {
    pub kind: Kind,
    pub adapter: Py<PyAny>,
    /// The exact types of its arrays. A subclass may give operations any meaning.
    types: Vec<Py<PyType>>,
    /// From functions, and from attribute names, to `Spelling`s.
    pub vocabulary: Py<PyDict>,
    /// Functions that say whether a tool is recording the library's operations.
    observers: Vec<Py<PyAny>>,
    /// The same, for tools that would see a trace but not a replay.
    trace_observers: Vec<Py<PyAny>>,
    /// The globals of `torch.autograd.forward_ad`.
    forward_mode: Option<Py<PyDict>>,
    /// The globals of `torch.autograd.profiler`.
    profiler: Option<Py<PyDict>>,
    reader: Reader,
}

static LIBRARIES: [PyOnceLock<Library>; 3] = [const { PyOnceLock::new() }; 3];

impl Library {
    /// Imports the adapter on first use. Only call it for a library that the user has imported.
    #[inline]
    pub fn get(py: Python<'_>, kind: Kind) -> PyResult<&'static Self> {
        LIBRARIES[kind as usize].get_or_try_init(py, || {
            let adapter = py.import(format!("fuselane._libraries.{}", kind.name()))?.into_any();
            let reader = match kind {
                Kind::NumPy => Reader::NumPy,
                Kind::Torch => torch::Exchange::find(&adapter)?.map_or(Reader::Adapter, Reader::Torch),
                Kind::CuPy => Reader::Adapter,
            };
            let (types, vocabulary) =
                (adapter.getattr("ARRAY_TYPES")?.extract()?, adapter.getattr("VOCABULARY")?.extract()?);
            let listed = |name| adapter.getattr_opt(name)?.map_or(Ok(Vec::new()), |functions| functions.extract());
            let (observers, trace_observers) = (listed("OBSERVERS")?, listed("TRACE_OBSERVERS")?);
            let globals =
                |name| adapter.getattr_opt(name)?.map(|globals| Ok(globals.cast_into()?.unbind())).transpose();
            let (forward_mode, profiler): (PyResult<_>, PyResult<_>) = (globals("FORWARD_MODE"), globals("PROFILER"));
            Ok(Self {
                kind,
                adapter: adapter.unbind(),
                types,
                vocabulary,
                observers,
                trace_observers,
                forward_mode: forward_mode?,
                profiler: profiler?,
                reader,
            })
        })
    }

    /// The library, if the user has imported it.
    pub fn if_imported(py: Python<'_>, kind: Kind) -> PyResult<Option<&'static Self>> {
        static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
        if let Some(library) = LIBRARIES[kind as usize].get(py) {
            return Ok(Some(library));
        }
        let module = MODULES.import(py, "sys", "modules")?.get_item(kind.name())?;
        module.filter(|module| !module.is_none()).map(|_| Self::get(py, kind)).transpose()
    }

    /// The library whose exact array type `object` has, among those in use so far.
    #[inline]
    pub fn known_for(object: &Bound<'_, PyAny>) -> Option<&'static Self> {
        LIBRARIES.iter().filter_map(|library| library.get(object.py())).find(|library| library.has_type_of(object))
    }

    #[inline]
    pub fn has_type_of(&self, object: &Bound<'_, PyAny>) -> bool {
        self.types.iter().any(|known| known.as_ptr() == object.get_type_ptr().cast::<ffi::PyObject>())
    }

    /// As `known_for`, but also for the first array of a library.
    pub fn of(object: &Bound<'_, PyAny>) -> PyResult<Option<&'static Self>> {
        if let Some(library) = Self::known_for(object) {
            return Ok(Some(library));
        }
        if !matches!(&*object.get_type().name()?.to_cow()?, "ndarray" | "Tensor" | "Parameter") {
            return Ok(None);
        }
        Kind::ALL.into_iter().try_for_each(|kind| Self::if_imported(object.py(), kind).map(drop))?;
        Ok(Self::known_for(object))
    }

    /// Whether a tool is recording the library's operations. It would not see a kernel, and take the result for a constant.
    #[inline]
    pub fn is_observed(&self, py: Python<'_>, is_tracing: bool) -> PyResult<bool> {
        let mut observers = self.observers.iter().chain(self.trace_observers.iter().filter(|_| is_tracing));
        observers
            .try_fold(self.has_tangents(py)?, |found, observer| Ok(found || observer.bind(py).call0()?.is_truthy()?))
    }

    /// If Dynamo is watching this thread's Python code, calls `run` while it is not. The function that only asks about
    /// that drops a reference in torch 2.6.
    pub fn outside_dynamo<T>(&self, py: Python<'_>, run: impl FnOnce() -> T) -> PyResult<Option<T>> {
        let set_callback = self.adapter.bind(py).getattr(intern!(py, "set_frame_callback"))?;
        let callback = set_callback.call1((py.None(),))?;
        if callback.is_none() {
            return Ok(None);
        }
        let outcome = callback.is_truthy().is_ok_and(|compiles| compiles).then(run);
        set_callback.call1((callback,)).map(|_| outcome)
    }

    /// Whether any tensor may carry a tangent, which kernels would drop.
    #[inline]
    pub fn has_tangents(&self, py: Python<'_>) -> PyResult<bool> {
        let level = self
            .forward_mode
            .as_ref()
            .map_or(Ok(None), |globals| globals.bind(py).get_item(intern!(py, "_current_level")))?;
        Ok(level.map_or(Ok(-1), |level| level.extract::<i64>())? >= 0)
    }

    /// Calls `run`. The library's profiler, if it is on, shows that under a name.
    #[inline]
    pub fn profiled<T>(
        &self,
        py: Python<'_>,
        name: impl FnOnce() -> String,
        run: impl FnOnce() -> PyResult<T>,
    ) -> PyResult<T> {
        let flag = |globals: &Py<PyDict>| globals.bind(py).get_item(intern!(py, "_is_profiler_enabled"));
        let is_on = self.profiler.as_ref().map_or(Ok(None), flag)?.is_some_and(|flag| flag.is(PyBool::new(py, true)));
        let span = is_on.then(|| self.adapter.bind(py).call_method1("begin_span", (name(),))).transpose()?;
        let outcome = run();
        span.map(|span| span.call_method1("__exit__", ((), (), ()))).transpose()?;
        outcome
    }

    pub fn array_type<'py>(&self, py: Python<'py>) -> &Bound<'py, PyType> {
        self.types[0].bind(py)
    }

    /// Reads an array of one of the library's exact types, and gives `dimension` each size and byte stride. `None` if
    /// kernels cannot use its memory as it is. The caller must know that it has no tangent.
    #[inline(always)]
    pub fn inspect(
        &self,
        array: &Bound<'_, PyAny>,
        mut dimension: impl FnMut(usize, isize),
    ) -> PyResult<Option<Header>> {
        type Described = (usize, usize, Vec<usize>, Vec<isize>, Option<u16>, bool);
        let described: Option<Described> = match &self.reader {
            // SAFETY: the caller has checked the type.
            Reader::NumPy => return unsafe { numpy::inspect(array, dimension) },
            // SAFETY: as above.
            Reader::Torch(exchange) => return unsafe { exchange.inspect(array, dimension) },
            Reader::Adapter => {
                self.adapter.bind(array.py()).call_method1(intern!(array.py(), "describe"), (array,))?.extract()?
            }
        };
        Ok(described.map(|(address, dtype, shape, strides, gpu, requires_grad)| {
            shape.into_iter().zip(strides).for_each(|(size, stride)| dimension(size, stride));
            Header {
                place: Place { kind: self.kind, gpu },
                address,
                dtype: DType::ALL[dtype],
                requires_grad,
                is_read_only: false,
            }
        }))
    }

    /// As `inspect`, with the dimensions collected.
    pub fn read(&self, array: &Bound<'_, PyAny>) -> PyResult<Option<Memory>> {
        let (mut shape, mut strides) = (Shape::new(), Strides::new());
        let header = self.inspect(array, |size, stride| {
            shape.push(size);
            strides.push(stride);
        })?;
        Ok(if self.has_tangents(array.py())? { None } else { header.map(|header| header.with(shape, strides)) })
    }

    /// The address of a tensor, if its storage holds this many bytes from there.
    ///
    /// # Safety
    /// `tensor` must have one of the library's exact types.
    #[inline]
    pub unsafe fn backed_address(&self, tensor: &Bound<'_, PyAny>, bytes: usize) -> Option<usize> {
        match &self.reader {
            // SAFETY: the caller vouches for the type.
            Reader::Torch(exchange) => unsafe { exchange.backed_address(tensor, bytes) },
            _ => self.read(tensor).ok()?.map(|memory| memory.address),
        }
    }

    /// Whether an array's elements still lie where they did.
    pub fn still_has(&self, array: &Bound<'_, PyAny>, memory: &Memory) -> PyResult<bool> {
        let Memory { place, address, layout: old, .. } = memory;
        let is_same = |Memory { layout, address: now, .. }: Memory| {
            layout.shape == old.shape && (old.count() == 0 || (now == *address && layout.steps_like(old)))
        };
        Ok(match self.exchange().filter(|_| old.count() > 0) {
            _ if !self.has_type_of(array) => false,
            // SAFETY: the type has just been checked.
            Some(exchange) => unsafe {
                exchange.address_if_like(array, old, place.gpu) == Some(*address)
                    && exchange.backed_address(array, old.span().end as usize).is_some()
            },
            None => self.read(array)?.is_some_and(is_same),
        })
    }

    /// torch's quick way to read tensors, if it has one.
    pub fn exchange(&self) -> Option<&torch::Exchange> {
        if let Reader::Torch(exchange) = &self.reader { Some(exchange) } else { None }
    }

    /// The caller's current stream on a GPU.
    #[inline]
    pub fn stream(&self, py: Python<'_>, gpu: u16) -> PyResult<Stream> {
        match &self.reader {
            Reader::Torch(exchange) => exchange.stream(py, gpu),
            _ => self.adapter.bind(py).call_method1(intern!(py, "stream"), (gpu,))?.extract().map(Stream),
        }
    }

    /// Prepares the allocation of arrays with this layout.
    pub fn allocator(&'static self, py: Python<'_>, layout: &Layout, gpu: Option<u16>) -> PyResult<Allocator> {
        let (shape, strides) = (PyTuple::new(py, &layout.shape)?, PyTuple::new(py, &layout.strides)?);
        let prepared = self
            .adapter
            .bind(py)
            .call_method1(intern!(py, "allocator"), (layout.dtype as usize, shape, strides, gpu))?;
        let (function, arguments): (Py<PyAny>, _) = prepared.extract()?;
        if self.kind == Kind::NumPy {
            function.cast_bound::<::numpy::PyArrayDescr>(py)?;
        }
        Ok(Allocator { library: self, layout: layout.clone(), gpu, function, arguments })
    }
}

/// The memory of `object`, if it is an array that kernels can use.
pub fn memory_of(object: &Bound<'_, PyAny>) -> PyResult<Option<Memory>> {
    Library::of(object)?.map_or(Ok(None), |library| library.read(object))
}

/// Makes fresh arrays through the caller's library, so that its allocator, streams and graph capture know them.
pub struct Allocator {
    library: &'static Library,
    layout: Layout,
    gpu: Option<u16>,
    /// For NumPy, the dtype.
    function: Py<PyAny>,
    arguments: Py<PyTuple>,
}

impl Allocator {
    /// A fresh array and its address.
    #[inline]
    pub fn allocate<'py>(&self, py: Python<'py>) -> PyResult<(Bound<'py, PyAny>, usize)> {
        if let Reader::NumPy = self.library.reader {
            // SAFETY: `allocator` has checked the type.
            return numpy::allocate(unsafe { self.function.bind(py).cast_unchecked() }, &self.layout);
        }
        let array = self.function.bind(py).call1(self.arguments.bind(py))?;
        // A mode or a patch could make the library return anything.
        let address = match &self.library.reader {
            _ if array.get_type_ptr().cast() != self.library.types[0].as_ptr() => None,
            // SAFETY: the type has just been checked, and no mode sees the CPU's allocator.
            Reader::Torch(exchange) if self.gpu.is_none() => Some(unsafe { exchange.address(&array) }),
            // SAFETY: the type has just been checked.
            Reader::Torch(exchange) => unsafe { exchange.backed_address(&array, 0) },
            _ => self.library.read(&array)?.filter(|memory| memory.place.gpu == self.gpu).map(|memory| memory.address),
        };
        let address = address.filter(|&address| address != 0 || self.layout.count() == 0);
        let unusable = || DeviceError::new_err("the array library allocated a result without ordinary memory");
        Ok((array, address.ok_or_else(unusable)?))
    }
}
