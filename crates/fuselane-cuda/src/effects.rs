//! Printing and the cycle counter in PTX.

use fuselane_ir::{Field, Kernel, Scalar, Value};

use crate::ptx::{Emitter, untyped};

/// The driver's `vprintf`, and a format for each line. Formats are written as numbers, so no text becomes code.
pub(crate) fn declarations(kernel: &Kernel) -> String {
    if kernel.lines.is_empty() {
        return String::new();
    }
    let mut text = ".extern .func (.param .b32 count) vprintf(.param .b64 format, .param .b64 values);\n".to_owned();
    for (number, line) in kernel.lines.iter().enumerate() {
        let directive = |field: &Field| match *field {
            Field::Text(ref text) => text.replace('%', "%%").replace('\0', "\\0"),
            Field::Unsigned(_) => "%llu".into(),
            Field::Number(value) => ["", "%lld", "%lld", "%.9g", "%.17g"][kernel.type_of(value).scalar as usize].into(),
        };
        let format = line.fields.iter().map(directive).collect::<String>() + "\n\0";
        text += &format!(
            ".global .b8 format{number}[{}] = {{{}}};\n",
            format.len(),
            format.bytes().map(|byte| byte.to_string()).collect::<Vec<_>>().join(",")
        );
    }
    text + "\n"
}

impl Emitter<'_> {
    pub(crate) fn print(&mut self, number: usize) {
        let line = &self.kernel.lines[number];
        let values = line.fields.iter().filter_map(|field| match *field {
            Field::Text(_) => None,
            Field::Number(value) | Field::Unsigned(value) => Some(value),
        });
        for lane in 0..line.lanes.into() {
            self.text += "  {\n";
            self.line(format!(".local .align 8 .b8 list[{}]", 8 * line.fields.len()));
            for (place, value) in values.clone().enumerate() {
                let register = self.lane(value, lane);
                let wide = match self.kernel.type_of(value).scalar {
                    Scalar::I32 => self.compute("cvt.s64.s32", Scalar::I64, &[&register]),
                    Scalar::F32 => self.compute("cvt.f64.f32", Scalar::F64, &[&register]),
                    _ => register,
                };
                self.line(format!("st.local.b64 [list+{}], {wide}", 8 * place));
            }
            let format = self.compute("cvta.global.u64", Scalar::I64, &[&format!("format{number}")]);
            let (list, count) = (self.compute("cvta.local.u64", Scalar::I64, &["list"]), self.register(Scalar::I32));
            let guard = line.mask.map_or(String::new(), |mask| format!("@{} ", self.lane(mask, lane)));
            self.line(format!("{guard}call ({count}), vprintf, ({format}, {list})"));
            self.text += "  }\n";
        }
    }

    /// The assembler would move the value's work past the counter, so a fence that depends on it comes between.
    pub(crate) fn clock(&mut self, after: Value) -> String {
        let ty = self.kernel.type_of(after);
        for lane in 0..ty.lanes.into() {
            let bits = self.copy(ty.scalar.integer(), &self.lane(after, lane));
            let is_unlikely =
                self.compute(&format!("setp.eq.{}", untyped(ty.scalar)), Scalar::Bool, &[&bits, "0x7EADBEEF"]);
            self.line(format!("@{is_unlikely} membar.gl"));
        }
        self.line("membar.cta".into());
        self.copy(Scalar::I64, "%clock64")
    }
}
