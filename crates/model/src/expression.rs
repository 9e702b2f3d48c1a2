//! CEL expressions over a record. Each field is a variable, and `record` is a map of them all.

mod arithmetic;
mod growth;

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock, Mutex},
};

pub use cel::Value;
use cel::{
    Context, Env, IdedExpr,
    common::ast::{EntryExpr, Expr},
};

/// The variable for `has(record.x)`, and for fields whose names are not identifiers.
pub const WHOLE_RECORD: &str = "record";
/// With the nesting, it bounds how deep parsing and evaluation recurse.
const LONGEST_TEXT: usize = 2048;
const DEEPEST_NESTING: u16 = 32;
/// The generated parser's frames are large.
const PARSER_STACK_BYTES: usize = 64 << 20;

const MOST_REMEMBERED: usize = 8192;

static ENVIRONMENT: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut environment = Env::stdlib();
    // These fail only for names that are taken, which the tests would show.
    let _ = environment.add_extension(cel::extensions::strings);
    let _ = environment.add_extension(cel::extensions::math);
    Arc::new(environment)
});

static STANDARD_LIBRARY: LazyLock<Context<'static, 'static>> = LazyLock::new(|| {
    let mut library = Context::with_env(ENVIRONMENT.clone());
    arithmetic::declare(&mut library);
    growth::declare(&mut library);
    library
});

/// A pipeline is checked again at each step of a move, and parsing is slow.
static COMPILED: LazyLock<Mutex<HashMap<String, Expression>>> = LazyLock::new(Mutex::default);

#[derive(Clone, Debug)]
pub struct Expression {
    text: String,
    tree: Arc<IdedExpr>,
    variables: Vec<String>,
}

impl PartialEq for Expression {
    fn eq(&self, other: &Expression) -> bool {
        self.text == other.text
    }
}

impl Expression {
    /// The error says what is wrong with the text.
    pub fn compile(text: &str) -> Result<Expression, String> {
        if let Some(known) = COMPILED.lock().ok().and_then(|compiled| compiled.get(text).cloned()) {
            return Ok(known);
        }
        let expression = Expression::parse(text)?;
        if let Ok(mut compiled) = COMPILED.lock() {
            if compiled.len() >= MOST_REMEMBERED {
                compiled.clear();
            }
            compiled.insert(text.to_owned(), expression.clone());
        }
        Ok(expression)
    }

    fn parse(text: &str) -> Result<Expression, String> {
        if text.len() > LONGEST_TEXT {
            return Err(format!("the expression is longer than {LONGEST_TEXT} bytes"));
        }
        let parse = || {
            let parsed = ENVIRONMENT.parser().max_recursion_depth(DEEPEST_NESTING).parse(text);
            parsed.map(arithmetic::loosen).map_err(|faults| {
                let first =
                    faults.errors.first().map(|first| format!(" at column {}: {}", first.pos.1, first.msg));
                format!("the expression cannot be read{}", first.unwrap_or_default())
            })
        };
        let tree = std::thread::scope(|scope| {
            let thread =
                std::thread::Builder::new().stack_size(PARSER_STACK_BYTES).spawn_scoped(scope, parse);
            let outcome =
                thread.map_err(|error| format!("the expression cannot be parsed now: {error}"))?.join();
            outcome.unwrap_or_else(|_| Err("the expression cannot be read".to_owned()))
        })?;
        if loop_depth(&tree) > 1 {
            return Err(
                "the expression nests or chains macros that loop, such as `map` and `exists`".to_owned()
            );
        }
        let variables = tree.references().variables().into_iter().map(str::to_owned).collect();
        Ok(Expression { text: text.to_owned(), tree: Arc::new(tree), variables })
    }

    /// `lookup` is asked only for the variables that the expression uses.
    pub fn evaluate(&self, lookup: impl Fn(&str) -> Option<Value>) -> Result<Value, String> {
        let mut scope = STANDARD_LIBRARY.new_inner_scope();
        for name in &self.variables {
            lookup(name).into_iter().for_each(|value| scope.add_variable_from_value(name, value));
        }
        scope.resolve(&self.tree).map_err(|error| match error {
            cel::ExecutionError::UndeclaredReference(name) => {
                format!("there is no field or function `{name}`")
            }
            error => error.to_string(),
        })
    }
}

/// The evaluator has no budget, and loops within or over loops can take exponential time and memory.
fn loop_depth(tree: &IdedExpr) -> u32 {
    let (mut deepest, mut pending) = (0, vec![(tree, 0)]);
    while let Some((node, depth)) = pending.pop() {
        let depth = depth + u32::from(matches!(node.expr, Expr::Comprehension(_)));
        deepest = deepest.max(depth);
        pending.extend(children(&node.expr).into_iter().map(|child| (child, depth)));
    }
    deepest
}

fn children(node: &Expr) -> Vec<&IdedExpr> {
    let entries = match node {
        Expr::Unspecified | Expr::Ident(_) | Expr::Literal(_) => return Vec::new(),
        Expr::Call(call) => return call.target.as_deref().into_iter().chain(&call.args).collect(),
        Expr::Comprehension(each) => return vec![&each.iter_range, &each.loop_cond, &each.loop_step],
        Expr::List(list) => return list.elements.iter().collect(),
        Expr::Select(select) => return vec![&select.operand],
        Expr::Map(map) => &map.entries,
        Expr::Struct(message) => &message.entries,
    };
    let parts = entries.iter().flat_map(|entry| match &entry.expr {
        EntryExpr::StructField(field) => vec![&field.value],
        EntryExpr::MapEntry(entry) => vec![&entry.key, &entry.value],
    });
    parts.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_heat(text: &str) -> Result<Value, String> {
        Expression::compile(text)?.evaluate(|name| (name == "heat").then_some(Value::Float(80.5)))
    }

    #[test]
    fn fields_are_variables_and_numbers_compare_across_types() {
        assert_eq!(with_heat("heat > 80 ? 'high' : 'low'"), Ok("high".into()));
        assert_eq!(with_heat("cold > 80"), Err("there is no field or function `cold`".to_owned()));
        assert!(with_heat("heat >").unwrap_err().contains("column 7"));
    }

    #[test]
    fn arithmetic_on_a_field_does_not_depend_on_how_its_number_was_written() {
        let of = |text: &str, n: &Value| Expression::compile(text)?.evaluate(|_| Some(n.clone()));
        for n in [Value::Int(7), Value::Float(7.0)] {
            assert_eq!(of("n * 1.5 + 1", &n), Ok(Value::Float(11.5)));
            assert_eq!(of("(n - 2) / 2", &n), Ok(Value::Float(2.5)));
            assert_eq!(of("n % 2 == 1 && [n].all(x, x * 0.5 == 3.5)", &n), Ok(true.into()));
            assert_eq!(of("[int(n) / 2, 7 / 2]", &n), Ok(vec![3, 3].into()));
            assert!(of("n / 0", &n).is_err());
            let rounded =
                "math.round(n) + math.floor(n) + math.ceil(n) + math.trunc(n) == 28 && !math.isNaN(n)";
            assert_eq!(of(rounded, &n), Ok(true.into()));
            assert_eq!(of("math.greatest(n, 2.5) == 7 && math.least(n, 2.5, 3) == 2.5", &n), Ok(true.into()));
        }
        assert!(matches!(of("n + 1", &Value::Int(1 << 60)), Ok(Value::Int(sum)) if sum == (1 << 60) + 1));
        assert_eq!(of("n + '/' + n.split('-')[1].upperAscii()", &"a-b".into()), Ok("a-b/B".into()));
        assert_eq!(with_heat("math.floor(math.abs(-heat))"), Ok(Value::Float(80.0)));
    }

    #[test]
    fn loops_may_stand_side_by_side_but_not_multiply() {
        assert_eq!(with_heat("[1, 90].exists(x, x > heat) && [1].all(x, x < heat)"), Ok(true.into()));
        for text in [
            "[1].all(x, [1].all(y, true))",
            "['a'].map(x, x + x).map(x, x + x)",
            "[{1: [1].map(x, x)}].all(x, true)",
        ] {
            assert!(with_heat(text).unwrap_err().contains("nests or chains"), "{text}");
        }
    }

    #[test]
    fn text_cannot_grow_without_bound() {
        assert_eq!(
            with_heat("'a-b-c'.replace('-', '+', 1).replace('c', 'd').split('-').join('/') + ['x'].join()"),
            Ok("a+b/dx".into())
        );
        for step in [".replace('', '0123456789')", ".split('').join('0123456789')"] {
            assert!(
                with_heat(&format!("'ab'{}", step.repeat(12))).unwrap_err().contains("longer than 4 MiB"),
                "{step}"
            );
        }
    }

    #[test]
    fn no_text_overflows_the_stack() {
        for text in ["(".repeat(2000), "[".repeat(2000), "!".repeat(2000), "a?b:".repeat(500), String::new()]
        {
            assert!(with_heat(&text).is_err());
        }
        for chain in ["+1", ".a", "[0]", "||a"] {
            let _ = with_heat(&format!("heat{}", chain.repeat(2040 / chain.len())));
        }
    }
}
