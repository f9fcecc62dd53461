import pytest

from tests.support import run_python


@pytest.mark.slow
def test_a_dense_layer_trains_with_a_users_matmul_kernel_and_gives_the_same_step():
    run_python("""
        from float_array.training import SGD, Network, dense, squared_error
        def stepped():
            model = Network([dense("out", 3, 2, rng=0)], squared_error, SGD(0.1))
            model.train({"input": np.eye(3, dtype="f"), "labels": np.ones((3, 2), "f")})
            return model.export_weights().wait()
        fused, shapes = stepped(), []
        fa.ops.matmul.register(lambda a, b: shapes.append(b.shape) or a @ b)
        assert fa.compare(stepped(), fused, atol=1e-6).ok
        assert shapes[0] == (3, 2) and len(shapes) == 2  # the product, and the weight's gradient
    """)
