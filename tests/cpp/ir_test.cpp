// The builder, the verifier and the printer.
#include "tests/cpp/harness.h"
#include "torch_glow/ir/error.h"
#include "torch_glow/ir/printer.h"
#include "torch_glow/ir/rewrite.h"
#include "torch_glow/ir/verifier.h"

namespace glow::testing {
namespace {

using enum DType;

TEST(Builder, InfersTypes) {
  Builder b;
  const Value x = add_input(b, {F32, {2, 1, 4}}), y = add_input(b, {F32, {3, 1}});
  EXPECT_EQ((x + y).shape(), (Shape{2, 3, 4}));
  EXPECT_EQ(lt(x, 0).dtype(), Bool);
  EXPECT_EQ(reduce(ScalarOp::Add, x, {2, 0}).shape(), (Shape{1, 1, 1}));
  EXPECT_EQ(concat({x, x, x}, 1).shape(), (Shape{2, 3, 4}));
  EXPECT_EQ(pad(y, {1, 0}, {2, 3}, 0.0).shape(), (Shape{6, 4}));
  EXPECT_EQ(windows(x, 2, 2, 2, 2).shape(), (Shape{2, 1, 2, 2}));
  EXPECT_EQ(matmul(cast(y, F16), x).node().type, (TensorType{F32, {2, 3, 4}}));
  EXPECT_NO_THROW(verify(b.graph()));
}

TEST(Builder, SkipsViewsThatChangeNothing) {
  Builder b;
  const Value x = add_input(b, {F32, {2, 3}});
  EXPECT_EQ(transpose(transpose(x, 0, 1), 0, 1), x);
  EXPECT_EQ(reshape(reshape(x, {6}), {2, 3}), x);
  EXPECT_EQ(slice(slice(x, 1, 2, 3, -1), 1, 2, 3, -1), x);
  EXPECT_EQ(cast(x, F32), x);
}

TEST(Builder, MergesViewsOfOneKind) {
  Builder b;
  const Value x = b.iota(20);
  const Value view = slice(slice(x, 0, 1, 9, 2), 0, 7, 3, -3);
  EXPECT_EQ(view.operand(0), x);
  EXPECT_EQ(interpret(view), (Numbers{15, 9, 3}));
}

TEST(Builder, DeclinesOperandsThatDoNotFit) {
  Builder b;
  const Value x = add_input(b, {F32, {2, 3}}), n = add_input(b, {I64, {2, 3}});
  EXPECT_THROW(x + n, Unsupported);
  EXPECT_THROW(x + transpose(x, 0, 1), Unsupported);
  EXPECT_THROW(apply(ScalarOp::Exp, n), Unsupported);
  EXPECT_THROW(-cast(x, F16), Unsupported);
  EXPECT_THROW(reshape(x, {5}), Unsupported);
  EXPECT_THROW(slice(x, 1, 1, 3), Unsupported);
  EXPECT_THROW(permute(x, {0, 0}), Unsupported);
  EXPECT_THROW(reduce(ScalarOp::Add, x, {1, 1}), Unsupported);
  EXPECT_THROW(reduce(ScalarOp::Sub, x, {1}), Unsupported);
  EXPECT_THROW(concat({x, n}, 0), Unsupported);
  EXPECT_THROW(b.fill(0.0, F32, {int64_t{1} << 40, int64_t{1} << 40}), Unsupported);
}

TEST(Builder, SaysWhatItExpectedAndWhatCame) {
  Builder b;
  const Value x = add_input(b, {F32, {2, 3}});
  try {
    matmul(x, x);
    FAIL() << "the product was accepted";
  } catch (const Unsupported& error) {
    EXPECT_STREQ(error.what(),
                 "matmul expects matching inner extents, but got (f32[2, 3], f32[2, 3])");
  }
}

Graph doubling() {
  Builder b;
  return finish({add_input(b, {F32, {4}}) * 2});
}

TEST(Verifier, FindsEachKindOfDamage) {
  const auto damaged = [](void (*damage)(Graph&)) {
    Graph graph = doubling();
    damage(graph);
    return graph;
  };
  EXPECT_NO_THROW(verify(doubling()));
  EXPECT_THROW(verify(damaged([](Graph& g) { g.nodes.back().operands[0] = g.size() - 1; })),
               InternalError);
  EXPECT_THROW(verify(damaged([](Graph& g) { g.nodes.back().operands.pop_back(); })),
               InternalError);
  EXPECT_THROW(verify(damaged([](Graph& g) { g.nodes.back().type.dtype = F64; })), InternalError);
  EXPECT_THROW(verify(damaged([](Graph& g) { g.outputs[0].strides.clear(); })), InternalError);
  EXPECT_THROW(verify(damaged([](Graph& g) { g.checks.push_back(0); })), InternalError);
}

TEST(Rewrite, RefusesAReplacementOfAnotherType) {
  const auto widen = [](Builder& b, NodeId, const std::vector<Value>&) { return b.iota(4); };
  EXPECT_THROW(rewrite(doubling(), widen), InternalError);
}

TEST(Printer, ShowsEveryNodeCheckAndOutput) {
  Builder b;
  const Value x = add_input(b, {F32, {2, 3}}, Binding::Live);
  b.check(add_input(b, {Bool, {}}));
  EXPECT_EQ(text(finish({reduce(ScalarOp::Max, transpose(x, 0, 1), {1})})),
            "%0: f32[2, 3] = live_weight 0 strides=[3, 1]\n"
            "%1: bool[] = input 1 strides=[]\n"
            "%2: f32[3, 2] = reindex [0+1*i1, 0+1*i0] %0\n"
            "%3: f32[3, 1] = reduce max [1] %2\n"
            "check %1\n"
            "output %3 strides=[1, 1]\n");
}

TEST(Printer, TellsCloseNumbersApart) {
  const auto printed = [](double value) { return to_string(Literal::of(value, F64), F64); };
  EXPECT_NE(printed(0.0), printed(-0.0));
  EXPECT_NE(printed(1.0), printed(1 + 0x1p-52));
}

}  // namespace
}  // namespace glow::testing
